"""The HDF5 and SQLite files of TensorFlow Federated."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.data.examples import Examples
from workbench.data.federated import FederatedData
from workbench.data.readers import files
from workbench.data.readers.table import as_names, listing
from workbench.data.readers.tff_stores import Hdf5Store, SqliteStore

MAX_RESIDENT_BYTES = 2**32
# A tf.train.Example keeps no shape. These are TFF's own, for EMNIST and CIFAR-100.
_USUAL_SHAPES = {"pixels": (28, 28), "image": (32, 32, 3)}


def from_tff(
    path: files.PathLike,
    split: str | None = None,
    *,
    x: str | Sequence[str] | None = None,
    y: str | Sequence[str] = "label",
    shapes: Mapping[str, Sequence[int]] | None = None,
    on_demand: bool = False,
) -> FederatedData:
    """Federated data from one of TFF's HDF5 files or SQLite databases. Values stay as stored.

    Args:
        split: Which split of a database to read, if it has several. An HDF5 file is one split.
        x: The feature that is the input, or a list of them for a dict. By default, the only one
            besides `y`.
        y: The feature that is the label, or a list of them for a dict.
        shapes: The shape of one example's feature, as in `{"pixels": (28, 28, 1)}`.
        on_demand: Read each client when it is needed. Otherwise the limit is 4 GiB.
    """
    path = files.existing(path)
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name one HDF5 or SQLite file.")
    head = files.first_bytes(path)
    store: Hdf5Store | SqliteStore
    if head.startswith(files.HDF5):
        if split is not None:
            raise ValueError(f"{path.name} is an HDF5 file, which is one split; leave out split=.")
        store = Hdf5Store(path)
    elif head.startswith(files.SQLITE):
        store = SqliteStore(path, split)
    else:
        files.refuse_foreign(path)
        raise ValueError(f"{path.name} is neither an HDF5 file nor an SQLite database.")

    stored = store.feature_shapes()
    x = _choose_input(stored, y) if x is None else x
    for name in *as_names(x), *as_names(y), *(shapes or {}):
        if name not in stored:
            raise ValueError(
                f"{path.name} has no feature {name!r}. Choose x= and y= from {listing(stored)}."
            )
    wanted = {name: _shape(name, stored[name], shapes or {}) for name in as_names(x) + as_names(y)}
    if on_demand:
        stat = path.stat()
        version = f"{stat.st_size} bytes at {stat.st_mtime_ns}; {split!r}, {x!r}, {y!r}, {wanted}"
        load = functools.partial(_load, store, x, y, wanted)
        return FederatedData(store.client_ids, load, on_demand=True, version=version)
    cure = "Pass on_demand=True to read each client when it is needed."
    files.check_size(path.name, store.size(wanted), MAX_RESIDENT_BYTES, cure)
    clients = {client: _arrange(found, x, y, wanted) for client, found in store.read_all(wanted)}
    return FederatedData(clients, clients.__getitem__)


def _choose_input(stored: Mapping[str, Any], y: Any) -> list[str] | str:
    others = [name for name in stored if name not in as_names(y)]
    if len(others) != 1:
        raise ValueError(f"Say which features to use: choose x= and y= from {listing(stored)}.")
    return others[0]


def _shape(name: str, stored: tuple[int, ...], given: Mapping[str, Sequence[int]]) -> tuple:
    if name not in given:
        usual = _USUAL_SHAPES.get(name, stored)
        return usual if stored == (math.prod(usual),) else stored
    if math.prod(given[name]) != math.prod(stored):
        raise ValueError(
            f"Feature {name!r} has {math.prod(stored)} values for each example, which do not make "
            f"the shape {tuple(given[name])}."
        )
    return tuple(given[name])


def _load(store: Any, x: Any, y: Any, shapes: Mapping[str, tuple], client: str) -> Examples:
    return _arrange(store.read(client, shapes), x, y, shapes)


def _arrange(found: Mapping[str, np.ndarray], x: Any, y: Any, shapes: Mapping) -> Examples:
    def pick(names: Any) -> Any:
        if not isinstance(names, str):
            return {name: pick(name) for name in names}
        array = found[names]
        # An array that does not fit is left for FederatedData to report with the client's id.
        fits = math.prod(array.shape[1:]) == math.prod(shapes[names])
        return array.reshape(len(array), *shapes[names]) if fits else array

    return pick(x), pick(y)
