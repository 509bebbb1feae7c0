"""The meeting of a model and its data: checks that they fit, before any training."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from workbench.data.federated import ClientId
from workbench.runtime import traits, trees
from workbench.runtime.backend import engine
from workbench.runtime.model import NO_KEY, Batch, PureModel
from workbench.runtime.trees import Tree
from workbench.runtime.weights import ModelWeights, Parts, layers_of


class _Range(NamedTuple):
    """Values that must lie in [0, high]. Under XLA others would be clamped without a word."""

    select: Callable[[Batch], np.ndarray]
    what: str
    high: int
    whole: bool
    cure: str
    ignored: int | None = None


class Fit:
    """What a model does with data shaped like one client's."""

    def __init__(self, model: PureModel, client: ClientId, rows: Batch) -> None:
        self._model = model
        self._sample = trees.map(lambda array: array[:3], rows)
        with _blaming(client):
            model.ensure_built(self._sample.x)
            _check_keys(model.keras, self._sample.x)
            sample = trees.map(keras.ops.convert_to_tensor, self._sample)
            with model.scope(self._weights(), NO_KEY, 0):
                outputs = model.predict(sample.x, training=False)
                for part in (model.keras._compile_loss, model.keras._compile_metrics):
                    if part is not None and not part.built:
                        part.build(sample.y, outputs)
            self._ranges = [
                *_label_ranges(model.keras, sample.y, outputs),
                *_input_ranges(model.keras),
            ]
        self.check(client, rows)
        with _blaming(client), model.scope(self._weights(), NO_KEY, 0) as scope:
            model.metrics.reset(scope)
            model.keras._compute_loss(sample.x, sample.y, outputs, sample.sample_weight, False)
            model.metrics.update(sample.x, sample.y, outputs, sample.sample_weight, None)
        _check_metrics_add_up(model, self._weights(), sample, outputs)
        self.can_pad = traits.can_pad(model, outputs)

    def _weights(self) -> Parts:
        return self._model.layout.split(ModelWeights.from_model(self._model.keras))

    @functools.cached_property
    def operations(self) -> set[str]:
        """The types of op that a training pass uses."""

        def predict(x: Tree, weights: Parts) -> Tree:
            with self._model.scope(weights, keras.ops.convert_to_tensor(NO_KEY), 0):
                return self._model.predict(x, training=True)

        return engine.operations(predict, self._sample.x, self._weights())

    @property
    def random_operations(self) -> list[str]:
        """The random ops among them. Keyed Dropout has none."""
        words = ("Random", "Multinomial", "TruncatedNormal", "Rng")
        return sorted(op for op in self.operations if any(word in op for word in words))

    @property
    def stateful_operations(self) -> list[str]:
        """The random ops that keep a counter of their own, which no key reaches."""
        return [op for op in self.random_operations if not op.startswith("Stateless")]

    def check(self, client: ClientId, rows: Batch) -> None:
        """Raises if a client's labels or tokens are not ones that the model knows."""
        for select, what, high, whole, cure, ignored in self._ranges:
            values = select(rows)
            good = (values >= 0) & (values <= high)
            if whole and values.dtype.kind == "f":
                good &= values == np.floor(values)
            if ignored is not None:
                good |= values == ignored
            if not good.all():
                where = tuple(np.argwhere(~good)[0])
                raise ValueError(
                    f"Client {client!r} has the {what} {values[where]} in row {where[0]}, but the "
                    f"model takes {'whole numbers' if whole else 'values'} from 0 to {high}. {cure}"
                )


@contextlib.contextmanager
def _blaming(client: ClientId) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"The data of client {client!r} does not fit the model. {error}"
        ) from error


def _check_keys(model: keras.Model, x: Tree) -> None:
    """Keras may match a dictionary with the wrong keys to the inputs by position."""
    if isinstance(x, Mapping) and (inputs := getattr(model, "_inputs_struct", None)) is not None:
        names = list(inputs) if isinstance(inputs, Mapping) else [i.name for i in model.inputs]
        if not set(names) <= set(x):
            raise ValueError(f"Its features are {list(x)}, but the model's inputs are {names}.")


def _picker(names: list[str], path: tuple[Any, ...]) -> Callable[[Tree], Any]:
    """Finds the array for the input or output at `path`, by position or by name as Keras does."""

    def pick(tree: Tree) -> Any:
        for key in path:
            if isinstance(tree, Mapping):
                tree = tree[key if key in tree else names[key]]
            elif isinstance(tree, list | tuple):
                tree = tree[key if isinstance(key, int) else names.index(key)]
        return trees.leaves(tree)[0]

    return pick


def _label_ranges(model: keras.Model, y: Tree, outputs: Tree) -> Iterator[_Range]:
    compiled = model._compile_loss
    names = (
        sorted(outputs)
        if isinstance(outputs, Mapping)
        else getattr(model, "output_names", None) or []
    )
    for path, loss, _, _ in compiled._flat_losses if compiled else ():
        name = traits.stock_name(getattr(loss, "fn", None)) or ""
        pick = _picker(names, path)
        try:
            labels, output = tuple(pick(y).shape[1:]), tuple(pick(outputs).shape[1:])
        except (KeyError, IndexError, TypeError, ValueError):
            continue  # Keras's own loss has the last word on such a structure.

        def select(rows: Batch, pick: Callable[[Tree], Any] = pick) -> np.ndarray:
            return pick(rows.y)

        if name == "sparse_categorical_crossentropy":
            cure = "Number the classes from 0, or give the last layer a unit for each."
            yield _Range(
                select, "label", output[-1] - 1, True, cure, loss._fn_kwargs.get("ignore_class")
            )
        elif name in traits.ROW_WISE_FUNCTIONS and output not in (
            labels,
            (*labels, 1),
            labels[:-1] if labels[-1:] == (1,) else labels,
        ):
            raise ValueError(
                f"A row's labels have the shape {labels} and its outputs {output}, but {name} needs "
                "them alike. For class numbers use sparse_categorical_crossentropy."
            )
        elif name.endswith("crossentropy"):
            yield _Range(select, "label", 1, False, f"{name} needs labels of 0 and 1.")


def _input_ranges(model: keras.Model) -> Iterator[_Range]:
    """For each embedding that reads an input directly."""
    functional = getattr(model, "_functional", None) or model
    inputs = getattr(functional, "_inputs_struct", None)
    for path, tensor in keras.tree.flatten_with_path(inputs) if inputs is not None else ():
        names = sorted(inputs) if isinstance(inputs, Mapping) else [i.name for i in model.inputs]
        pick = _picker(names, path)
        for layer in layers_of(model):
            reads = any(t is tensor for node in layer._inbound_nodes for t in node.input_tensors)
            if isinstance(layer, keras.layers.Embedding) and reads:
                cure = f"Give {layer.name} a larger input_dim."
                yield _Range(
                    lambda rows, pick=pick: pick(rows.x), "token", layer.input_dim - 1, False, cure
                )  # type: ignore[misc]


def _check_metrics_add_up(model: PureModel, weights: Parts, batch: Batch, outputs: Tree) -> None:
    """Metrics are summed over batches and clients, which is wrong for, say, a running maximum."""
    compiled = model.keras._compile_metrics
    custom = [m for m in (compiled.metrics if compiled else ()) if not traits.stock_name(m)]
    if not custom:
        return
    with model.scope(weights, NO_KEY, 0) as scope:
        model.metrics.reset(scope)
        seen = []
        for _ in range(2):
            model.metrics.update(batch.x, batch.y, outputs, batch.sample_weight, None)
            seen.append(
                [[np.array(scope.get_current_value(v)) for v in m.variables] for m in custom]
            )
    for metric, once, twice in zip(custom, *seen, strict=True):
        if not all(
            np.allclose(2 * a, b, rtol=1e-3, equal_nan=True)
            for a, b in zip(once, twice, strict=True)
        ):
            raise TypeError(
                f"The variables of the metric {metric.name!r} are not sums, so they cannot be added "
                "over clients. Keep sums in update_state, and do the rest in result."
            )
