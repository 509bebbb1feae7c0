"""A compiled Keras model as a pure function of weights, a batch and a key."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from keras.src.backend.common import global_state

from workbench.runtime import building, dropout, keys, trees
from workbench.runtime.building import KERAS_LOCK, ModelFn
from workbench.runtime.metrics import Metrics, Tally
from workbench.runtime.trees import Tensor, Tree
from workbench.runtime.weights import (
    BATCH_NORM,
    LayerChoice,
    Layout,
    ModelWeights,
    Parts,
    layers_of,
)


class Batch(NamedTuple):
    x: Tree
    y: Tree
    sample_weight: Tree = None
    count: Tensor = None  # How many of the rows are real, if the batch is padded.


class PureModel:
    """One model from `model_fn`, used only for its arithmetic: its variables are never assigned."""

    def __init__(
        self,
        model_fn: ModelFn,
        input_spec: Tree = None,
        batch_norm: str = "average",
        local_layers: Sequence[LayerChoice] = (),
    ) -> None:
        if batch_norm not in BATCH_NORM:
            raise ValueError(f"batch_norm must be one of {BATCH_NORM}, not {batch_norm!r}.")
        single = isinstance(local_layers, str | int | type)
        self.model_fn, self.batch_norm = model_fn, batch_norm
        self.local_layers: tuple[Any, ...] = (local_layers,) if single else tuple(local_layers)
        self._example = None if input_spec is None else building.example_of(input_spec)
        self._layout: Layout | None = None
        self._adopt(building.build(model_fn, example=self._example))

    def _adopt(self, model: keras.Model) -> None:
        self.keras, self.metrics = model, Metrics(model)
        if model.built and self._layout is None:
            self._layout = Layout.of(model, self.batch_norm, self.local_layers)
        self.architecture = building.architecture(model)
        # For layers that call keras.random without a seed, in place of Keras's global generator.
        self._ambient = keras.random.SeedGenerator(0)

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = ("keras", "metrics", "architecture", "_ambient")
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt(building.build(self.model_fn, example=self._example))

    def ensure_built(self, x: Tree) -> None:
        """Gives weights to a model that has none until it sees data."""
        if self._layout is None:
            example = trees.map(lambda array: array[:2], x)
            self._adopt(building.build(self.model_fn, example=example))
            self._example = example

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            raise ValueError(
                "The model has no weights until it sees data. Start it with keras.Input, pass "
                "input_spec= (a batch or a dataset's element_spec) to the builder, or use wb.train."
            )
        return self._layout

    @property
    def floats(self) -> str:
        """The type that float64 data is brought to."""
        return (
            "float64"
            if self.keras.dtype == "float64"
            or any(w.dtype == "float64" for w in self.keras.weights)
            else "float32"
        )

    @property
    def variables(self) -> Parts:
        """The Keras variables behind each part, for their shapes, paths and constraints."""
        model = self.keras
        return self.layout.split(ModelWeights(model.trainable_weights, model.non_trainable_weights))

    def initial_weights(self, seed: int) -> ModelWeights:
        self.layout  # noqa: B018  (raises for a model without weights)
        model = building.build(self.model_fn, seed, self._example)
        if building.architecture(model) != self.architecture:
            raise ValueError(
                "model_fn builds another model now than when this process was built, perhaps "
                "because a global that it reads has changed. Build the process again."
            )
        return ModelWeights.from_model(model)

    def to_keras(self, weights: ModelWeights) -> keras.Model:
        """A compiled model with these weights, which shares nothing with any other."""
        model = building.build(self.model_fn, example=self._example)
        held = {id(w) for w in self.keras.weights}
        changed = building.architecture(model) != self.architecture
        if changed or any(id(w) in held for w in model.weights):
            model = building.build(lambda: building.copy_of(self.keras), example=self._example)
        weights.assign_weights_to(model)
        return model

    def constrain(self, role: str, weights: list[Tensor]) -> list[Tensor]:
        """One part's weights after their layers' constraints."""
        pairs = zip(getattr(self.variables, role), weights, strict=True)
        return [w if v.constraint is None else v.constraint(w) for v, w in pairs]

    @contextlib.contextmanager
    def scope(self, weights: Parts, key: Tensor, step: Tensor) -> Iterator[keras.StatelessScope]:
        """Inside, the Keras model has these weights, and its draws are those of the key and step."""
        values = [*zip(trees.leaves(self.variables), trees.leaves(weights), strict=True)]
        with KERAS_LOCK, contextlib.ExitStack() as stack:
            for layer in layers_of(self.keras):
                if dropout.is_stock(layer):
                    stack.enter_context(calling(layer, functools.partial(dropout.call, layer)))
                elif self.batch_norm == "frozen" and isinstance(
                    layer, keras.layers.BatchNormalization
                ):
                    stack.enter_context(calling(layer, functools.partial(_infer, layer.call)))
            name = "global_seed_generator"
            stack.callback(
                global_state.set_global_attribute, name, global_state.get_global_attribute(name)
            )
            global_state.set_global_attribute(name, self._ambient)
            stack.callback(self.keras._clear_losses)
            yield stack.enter_context(
                keras.StatelessScope([*values, *self._seeds(key, step)], collect_losses=True)
            )

    def _seeds(self, key: Tensor, step: Tensor) -> list[tuple[keras.Variable, Tensor]]:
        """A state for each seed generator. A layer with a `seed_state(step)` chooses its own."""
        owners = [(layer, g) for layer in layers_of(self.keras) for g in layer._seed_generators]
        owners.append((None, self._ambient))
        words = keys.words(keys.fold(key, step), (len(owners), 2))
        states = [
            layer.seed_state(step) if hasattr(layer, "seed_state") else words[i]
            for i, (layer, _) in enumerate(owners)
        ]
        return [
            (g.state, ops.cast(s, g.state.dtype)) for (_, g), s in zip(owners, states, strict=True)
        ]

    def predict(self, x: Tree, training: bool) -> Tree:
        """The model's outputs. Call it inside `scope`."""
        model = self.keras
        return model(x, training=training) if model._call_has_training_arg else model(x)

    def forward(
        self, weights: Parts, batch: Batch, key: Tensor, step: Tensor, training: bool = True
    ) -> tuple[Tensor, Parts, Tally]:
        """The batch's loss, the weights with their new statistics, and the batch's metrics."""
        x, y, sample_weight, count = batch
        with self.scope(weights, key, step) as scope:
            self.metrics.reset(scope)
            given = dict(scope.state_mapping)
            outputs = self.predict(x, training)
            rows = ops.shape(trees.leaves(x)[0])[0]
            real, loss_weight = None, sample_weight
            if count is not None:
                real = ops.cast(ops.arange(rows, dtype="int32") < count, "float32")
                sample_weight = _masked(sample_weight, real)
                loss_weight = sample_weight * (rows / ops.cast(count, sample_weight.dtype))
            loss = self.keras._compute_loss(x, y, outputs, loss_weight, training)
            if loss.shape != ():
                raise ValueError("The loss is not one number. Compile it with a reduction.")
            self.metrics.update(x, y, outputs, sample_weight, real)
            tally = self.metrics.read(scope, loss, rows if count is None else count)
            for variable in self.variables.frozen:
                if scope.get_current_value(variable) is not given[id(variable)]:
                    raise ValueError(
                        f"{variable.path} changes in the forward pass, though its layer is frozen. "
                        "Make the layer trainable, or have it update only while it is."
                    )
            now = trees.map(scope.get_current_value, self.variables)
        return (
            loss,
            weights._replace(statistics=now.statistics, local_statistics=now.local_statistics),
            tally,
        )


NO_KEY = np.zeros(2, "uint32")
"""For calls whose draws do not matter."""


@contextlib.contextmanager
def calling(layer: keras.Layer, call: Callable[..., Any]) -> Iterator[None]:
    """Inside, `call` stands in for the layer's own. The user may hold the layer, so it is undone."""
    before = vars(layer).get("call")
    vars(layer)["call"] = call
    try:
        yield
    finally:
        del vars(layer)["call"]
        if before is not None:
            vars(layer)["call"] = before


def _infer(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return call(*args, **{**kwargs, "training": False})


def _masked(sample_weight: Tensor, real: Tensor) -> Tensor:
    if sample_weight is None:
        return real
    return ops.cast(sample_weight, "float32") * ops.reshape(
        real, (-1, *[1] * (len(sample_weight.shape) - 1))
    )
