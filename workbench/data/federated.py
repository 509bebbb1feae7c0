"""`FederatedData`: examples grouped by client."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import optree
import pandas as pd

from workbench.checks import check_whole
from workbench.data.examples import Examples, Layout, as_examples, named_arrays, num_rows
from workbench.data.ids import ClientId, as_id, ids_as_text, sorted_ids
from workbench.data.readers.encoding import Column, encode
from workbench.data.readers.tf_data import class_names

LoadFn = Callable[[Any], Any]
Version = str | int | None


class FederatedData:
    """Examples grouped by client, a client being one holder of data, such as a hospital.

    You seldom call this class: `from_clients`, `from_fn`, the readers such as `from_csv` and the
    partitions such as `dirichlet` all return one.

    It reads like a dict: `len(data)` counts the clients, `for id in data` goes through their ids,
    and `data[id]` is one client's `(x, y)` or `(x, y, sample_weight)`. These are the inputs, the
    labels and how much each example counts in the loss, with a row for each example. Each is a
    read-only NumPy array or, for a model with several inputs or outputs, a dict, list or tuple of
    arrays. All clients have the same structure, row shapes and dtypes. A client may be empty.

    Args:
        client_ids: The clients' names: ints or strs, each once.
        load_fn: A function from an id to that client's examples.
        on_demand: If True, `load_fn` is called at every `data[id]`. If False, it is called now,
            once for each client.
        version: For data on demand, a str or an int that stands for the content in `digest`.
        feature_names: The name of each column of `x`.
        label_names: What each class number in `y` stands for.
        categories: The possible values of each one-hot encoded column, by its name. Such a column
            has become one feature for each value: 1 in the rows that have it, and otherwise 0.
        encoding: How a table's columns became `x`. The readers of tables set it, for `encode`.

    Attributes:
        client_ids: The ids in canonical order: ints by value, and then strs.
        on_demand: Whether each `data[id]` loads the client afresh.
        version: As given.
        feature_names: A tuple, which is empty if the names are not known.
        label_names: Likewise. `label_names[y]` is the name of class `y`.
        categories: A dict of tuples, each in the order of its features.
        encoding: For each column that became features, its `name`, its `categories` and the `fill`
            for a gap. It is empty unless the data was read from a table.

    Example:
        >>> import workbench as wb
        >>> north, south = ([[0.5], [1.5]], [0, 1]), ([[2.5]], [1])
        >>> data = wb.data.from_clients({"north": north, "south": south})
        >>> list(data), data.sizes.tolist()
        (['north', 'south'], [2, 1])
        >>> x, y = data.pooled()
        >>> x.shape, y.tolist()
        ((3, 1), [0, 1, 1])
        >>> data.select(["south"]).digest() == data.digest()
        False
    """

    encoding: tuple[Column, ...] = ()
    _digested: tuple[list[int], str] = ([], "")

    def __init__(
        self,
        client_ids: Iterable[ClientId],
        load_fn: LoadFn,
        *,
        on_demand: bool = False,
        version: Version = None,
        feature_names: Iterable[str] = (),
        label_names: Iterable[Any] = (),
        categories: Mapping[str, Iterable[Any]] | None = None,
        encoding: Iterable[Column] = (),
    ) -> None:
        self.client_ids: Sequence[ClientId] = sorted_ids(client_ids)
        if not self.client_ids:
            raise ValueError("Federated data needs at least one client, and none was given.")
        self.on_demand = on_demand
        self.version = version
        self.feature_names = tuple(feature_names)
        self.label_names = tuple(label_names)
        self.categories = {name: tuple(levels) for name, levels in (categories or {}).items()}
        self.encoding = tuple(encoding)
        ids = self.client_ids
        self._members = ids if isinstance(ids, range) else frozenset(ids)
        self._layout: Layout | None = None
        self._load_fn = load_fn
        if not on_demand:
            clients = {client: self._load(client) for client in ids}
            layout = self._layout = self._layout or Layout.of(clients[ids[0]], ids[0])
            empty = {c: layout.conform(v, c) for c, v in clients.items() if num_rows(v) == 0}
            self._load_fn = (clients | empty).__getitem__

    def _load(self, client: ClientId) -> Examples:
        try:
            loaded = self._load_fn(client)
        except Exception as error:
            if self.on_demand:
                error.add_note(f"Raised while loading client {client!r}.")
            raise
        examples = as_examples(loaded, f"Client {client!r}")
        if self._layout is None and num_rows(examples):
            self._layout = Layout.of(examples, client)
        return self._layout.conform(examples, client) if self._layout else examples

    def __len__(self) -> int:
        return len(self.client_ids)

    def __iter__(self) -> Iterator[ClientId]:
        return iter(self.client_ids)

    def __contains__(self, client: object) -> bool:
        try:
            client = as_id(client)
        except TypeError:
            return False
        if isinstance(self._members, range) and isinstance(client, str):
            return False  # A range would compare the str with each of its numbers.
        return client in self._members

    def __getitem__(self, client: ClientId) -> Examples:
        client = self._known(client)
        return self._load(client) if self.on_demand else self._load_fn(client)

    def _known(self, client: ClientId) -> ClientId:
        if as_id(client) not in self:
            raise KeyError(f"There is no client {client!r}. The ids are {self._some_ids()}.")
        return as_id(client)

    @property
    def sizes(self) -> pd.Series:
        """The number of examples of each client, as a Series indexed by id.

        For data on demand this loads every client.
        """
        index = pd.Index(list(self.client_ids), name="client")
        return pd.Series([num_rows(self[c]) for c in self], index, name="num_examples")

    def pooled(self) -> Examples:
        """Joins all the clients' examples, as if one holder had them all.

        Returns:
            One `(x, y)` or `(x, y, sample_weight)` of new arrays, with the clients one after
            another in the order of `client_ids`. For data on demand this loads every client.
        """
        clients = [self[client] for client in self]
        return _joined([examples for examples in clients if num_rows(examples)] or clients[:1])

    def select(self, client_ids: Iterable[ClientId]) -> "FederatedData":
        """Keeps only some of the clients. Nothing is copied or loaded.

        Args:
            client_ids: The clients to keep, in any order. An unknown id raises a KeyError.

        Returns:
            A new `FederatedData`, with the same names for its features and labels.
        """
        ids = sorted_ids(client_ids)
        for client in ids:
            self._known(client)
        return derive(self, ids, self._load_fn, self.version)

    def encode(
        self, frame: Any, missing: Mapping[Any, Any] | None = None, decimal: str | None = None
    ) -> np.ndarray:
        """Turns new raw rows into the model's input, as this data's own table was turned into `x`.

        Columns are found by name, in any order. Others, such as the client and the label, need not
        be there and are passed over. A category that the table lacked gives 0 in all the features
        of its column, with a warning.

        Args:
            frame: A DataFrame, a dict for one row, or a list of such dicts.
            missing: `{column: value}` for gaps. By default they are filled as they were when the
                table was read, "mean" being that of all clients. A gap that is left is an error.
            decimal: "." or ",", for numbers given as text that could be read in two ways, as 1.200.

        Returns:
            A float32 matrix with a row for each given one, in their order.

        Example:
            >>> import workbench as wb
            >>> import pandas as pd
            >>> table = pd.DataFrame({"age": [61, 38], "smokes": ["yes", "no"], "ill": [1, 0]})
            >>> data = wb.data.from_dataframe(table, label="ill")
            >>> data.encode({"smokes": "no", "age": 50}).tolist()
            [[50.0, 1.0, 0.0]]
        """
        if not self.encoding:
            raise ValueError(
                "This data was not read from a table, so it does not know what raw rows look like. "
                "Call encode on what from_csv or from_dataframe returned, or on a split or a "
                "partition of that, and then apply any preprocessing of your own."
            )
        return encode(frame, self.encoding, missing, decimal)

    def digest(self) -> str:
        """A short hash that tells whether two data sets are the same.

        A saved run keeps this in place of its data, and so notices if it is given other data.

        Returns:
            32 hexadecimal digits that depend on the ids and on every array's shape, dtype and
            values. For data on demand, they depend on the ids and `version` alone.
        """
        state = hashlib.sha256(ids_as_text(self.client_ids).encode())
        if self.on_demand:
            state.update(f" version {self.version!a}".encode())
            return state.hexdigest()[:32]
        # The arrays may be the caller's, and change. A checksum tells. With a hash each time, a
        # second run would take 1.7 times as long to start.
        checksums = [*map(zlib.crc32, self._pieces())]
        if checksums != self._digested[0]:
            for piece in self._pieces():
                state.update(piece)
            self._digested = checksums, state.hexdigest()[:32]
        return self._digested[1]

    def _pieces(self) -> Iterator[Any]:
        for client in self:
            for name, array in named_arrays(self[client]):
                yield ascii((name, array.dtype.name, array.shape)).encode()
                yield _content(array)

    def plot(self, max_clients: int = 100, *, ax: Any = None) -> Any:
        """Draws each client's number of examples and, below that, its mix of labels.

        The mix is left out unless `y` is one class for each row.

        Args:
            max_clients: Of more clients than this, an evenly spaced sample is drawn.
            ax: Your own matplotlib axes to draw the mix into, or a list of two for both panels.

        Returns:
            A matplotlib figure, which a notebook shows if it is the last line of a cell.
        """
        from workbench.views.data import plot_clients

        check_whole("max_clients", max_clients, 1)
        return plot_clients(self, max_clients, ax)

    def _some_ids(self) -> str:
        more = f", ..., {self.client_ids[-1]!r}" if len(self) > 5 else ""
        return ", ".join(map(repr, self.client_ids[: 4 if more else 5])) + more

    def _facts(self) -> dict[str, str]:
        facts = {"clients": f"{len(self):,} ({self._some_ids()})"}
        if self.on_demand:
            facts["examples"] = f"loaded on demand, version {self.version!r}"
        else:
            sizes = self.sizes
            facts["examples"] = f"{sizes.sum():,} ({sizes.min():,} to {sizes.max():,} a client)"
        return {**facts, **(self._layout.describe() if self._layout else {})}

    def __repr__(self) -> str:
        return f"FederatedData({'; '.join(f'{k}: {v}' for k, v in self._facts().items())})"

    def _repr_html_(self) -> str:
        from workbench.views.style import facts_table

        facts = self._facts()
        for title, names in ("features", self.feature_names), ("labels", self.label_names):
            if names:
                more = f", ... ({len(names):,} in all)" if len(names) > 16 else ""
                facts[title] = ", ".join(map(repr, names[:16])) + more
        return facts_table("FederatedData", facts)


def _joined(parts: Sequence[Any]) -> Any:
    return optree.tree_map(lambda *arrays: np.concatenate(arrays), *parts)


def _content(array: np.ndarray) -> Any:
    if array.dtype == object:
        return ascii([str(v) if isinstance(v, str) else bytes(v) for v in array.flat]).encode()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def derive(
    source: FederatedData, client_ids: Iterable[ClientId], load_fn: LoadFn, version: Version
) -> FederatedData:
    """Other clients or rows, with the names of `source` and loaded as it is."""
    names = names_of(source)
    return FederatedData(client_ids, load_fn, on_demand=source.on_demand, version=version, **names)


def names_of(data: Any) -> dict[str, Any]:
    """What the numbers stand for, as keywords for `FederatedData`."""
    if not isinstance(data, FederatedData):
        return {"label_names": class_names(data)}
    keys = "feature_names", "label_names", "categories", "encoding"
    return {key: getattr(data, key) for key in keys}


def from_clients(clients: Mapping[Any, Any]) -> FederatedData:
    """Makes federated data from arrays that are already grouped by client.

    Numeric arrays are viewed, not copied, so do not change them while the data is in use.

    Args:
        clients: A dict from each client's id, an int or a str, to its `(x, y)` or
            `(x, y, sample_weight)`, with a row for each example. Each part is an array, a list of
            rows or, for a model with several inputs or outputs, a dict, list or tuple of arrays.
            A finite `tf.data.Dataset` of such tuples will do too, and is read into memory. All
            clients must agree in structure, row shape and dtype.

    Returns:
        A `FederatedData`.

    Example:
        >>> import workbench as wb
        >>> import numpy as np
        >>> x, y = np.zeros((5, 2), "float32"), np.array([0, 1, 1, 1, 0])
        >>> data = wb.data.from_clients({"north": (x[:3], y[:3]), "south": (x[3:], y[3:])})
        >>> data.sizes.to_dict()
        {'north': 3, 'south': 2}

        To preprocess, build new data from the old:

        >>> shifted = wb.data.from_clients({c: (data[c][0] + 1, data[c][1]) for c in data})
    """
    if not isinstance(clients, Mapping):
        raise TypeError(
            f"from_clients takes a dict {{id: (x, y)}}, not a {type(clients).__name__}. For a list "
            "of clients pass dict(enumerate(clients)); to divide one (x, y) use wb.data.iid."
        )
    # Keras numbers the folders of each directory from 0, whichever classes that one has.
    every = list(dict.fromkeys(filter(None, map(class_names, clients.values()))))
    names = every[0] if len(every) == 1 else tuple(sorted({n for own in every for n in own}))

    def load(client: ClientId) -> Any:
        if (own := class_names(clients[client])) in (names, ()):
            return clients[client]
        x, y, *rest = as_examples(clients[client], f"Client {client!r}")
        if y.ndim > 1:
            raise ValueError(
                f"Client {client!r} has the classes {own}, and others have other ones. Read the "
                "folders with label_mode='int', so that they can be numbered alike."
            )
        return x, np.array([*map(names.index, own)], y.dtype)[y], *rest

    return FederatedData(clients, load, label_names=names)


def from_fn(
    client_ids: Iterable[ClientId] | int, load_fn: LoadFn, *, version: Version = None
) -> FederatedData:
    """Makes federated data whose clients are loaded on demand: only when they are needed.

    Use it for more clients than fit in memory. Each client is checked as it is loaded. `sizes`,
    `pooled()` and the partitions load every client; `select` and `split` load none.

    Training adds up such clients' updates in another order than those of clients in memory, so
    the same rows can give weights that differ in their last bits.

    Args:
        client_ids: The ids, which are ints or strs, or a count n for the ids 0 to n - 1.
        load_fn: A function from an id to that client's `(x, y)` or `(x, y, sample_weight)`. It
            must give the same examples whenever it gets the same id. Nothing is cached.
        version: A str or an int that stands for the content, which is never read as a whole.
            Change it when the data changes, so that a checkpoint of the old data is refused.

    Returns:
        A `FederatedData` whose `on_demand` is True.

    Example:
        >>> import workbench as wb
        >>> import numpy as np
        >>> def load(client):
        ...     rng = np.random.default_rng(client)
        ...     return rng.normal(size=(8, 4)), rng.integers(2, size=8)
        >>> population = wb.data.from_fn(1_000_000, load, version="v1")
        >>> x, y = population[123_456]
        >>> len(population), x.shape
        (1000000, (8, 4))
    """
    if not isinstance(client_ids, Iterable):
        check_whole("The number of clients", client_ids, 1)
        client_ids = range(client_ids)
    if not callable(load_fn):
        raise TypeError(f"load_fn must be a function from an id to (x, y), not {load_fn!r:.60}.")
    if not isinstance(version, str | int | None):
        raise TypeError(f"version must be a str or an int, not {version!r:.60}.")
    return FederatedData(client_ids, load_fn, on_demand=True, version=version)
