"""Calling a user's `model_fn`: seeded, checked, and without touching what the user holds."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras.src.random import seed_generator
from keras.src.utils import rng_utils

from workbench.runtime import keys, trees
from workbench.runtime.trees import Tree
from workbench.runtime.weights import layers_of

ModelFn = Callable[[], keras.Model]

KERAS_LOCK = threading.RLock()
"""Held while a model is built or called: its layers keep losses and masks between calls."""

_CURE = """
    def model_fn():
        model = keras.Sequential([...])
        model.compile(loss=..., metrics=[...])
        return model"""


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the generators that Keras's initialisers draw from, and restores them afterwards."""
    with KERAS_LOCK:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        key = keys.derive(seed, "initial weights")
        random.seed(key.tobytes())
        np.random.seed(key)
        # Other threads draw from `random` too (a Dask worker's do), so Keras gets its own.
        seed_generator.python_random = rng_utils.random = random.Random(key.tobytes())
        try:
            yield
        finally:
            seed_generator.python_random = rng_utils.random = random
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def build(model_fn: ModelFn, seed: int = 0, example: Tree = None) -> keras.Model:
    """A new model with the seed's initial weights. It sees `example` if it has none without."""
    if isinstance(model_fn, keras.Layer) or not callable(model_fn):
        raise TypeError(
            f"model_fn must be a function that builds the model, not a {type(model_fn).__name__}. "
            f"Pass model_fn itself, without calling it:\n{_CURE}"
        )
    with _seeded(seed):
        model = model_fn()
        if not isinstance(model, keras.Model):
            raise TypeError(f"model_fn returned {model!r}, not a Keras model:\n{_CURE}")
        if not getattr(model, "compiled", False):
            raise TypeError(f"model_fn's model is not compiled, so it has no loss:\n{_CURE}")
        refuse_override(model, "train_step")
        if example is not None and not model.built:
            model(trees.map(keras.ops.convert_to_tensor, example))
    return model


def refuse_override(model: keras.Model, method: str) -> None:
    """Raises if the model has a step of its own, which the workbench would not run."""
    if getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method):
        raise TypeError(
            f"{type(model).__name__} overrides {method}, which federated training cannot run. Move "
            "a custom loss into compute_loss or add_loss, and a custom update into an Optimizer "
            "or an Algorithm."
        )


def example_of(input_spec: Tree) -> Tree:
    """Inputs of two rows for a spec of `(x, y)`, of `{"x": ..., "y": ...}` or of `x` alone."""
    if isinstance(input_spec, tuple) and len(input_spec) in (2, 3):
        input_spec = input_spec[0]
    elif isinstance(input_spec, Mapping) and set(input_spec) == {"x", "y"}:
        input_spec = input_spec["x"]

    def rows(spec: Any) -> np.ndarray:
        if not hasattr(spec, "shape") or not hasattr(spec, "dtype"):
            raise TypeError(
                "input_spec must hold things with a shape and a dtype, such as a batch (x, y) or "
                f"a dataset's element_spec, not {spec!r}."
            )
        shape = (2, *(1 if n is None else n for n in tuple(spec.shape)[1:]))
        dtype = getattr(spec.dtype, "as_numpy_dtype", spec.dtype)
        return (
            np.full(shape, "", object) if np.dtype(dtype).kind in "OSU" else np.zeros(shape, dtype)
        )

    return trees.map(rows, input_spec)


def architecture(model: keras.Model) -> dict[str, Any]:
    """What defines a model, as plain data, without the names that Keras numbers anew each time."""
    layers = [[type(layer).__name__, _settings(layer)] for layer in layers_of(model)]
    compiled = model.get_compile_config() or {}
    return {
        "layers": layers,
        "shapes": [list(w.shape) for w in (*model.trainable_weights, *model.non_trainable_weights)],
        **{
            k: _plain(compiled.get(k))
            for k in ("loss", "loss_weights", "metrics", "weighted_metrics")
        },
    }


def _settings(layer: keras.Layer) -> Any:
    if isinstance(layer, keras.Model):  # Its layers speak for it.
        return None
    try:
        return _plain(layer.get_config())
    except (NotImplementedError, TypeError, ValueError):  # It cannot be saved, but it can train.
        return None


def _plain(value: Any) -> Any:
    incidental = ("name", "module", "registered_name", "shared_object_id", "build_config", "code")
    if isinstance(value, Mapping):
        return {str(k): _plain(v) for k, v in value.items() if k not in incidental}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def copy_of(model: keras.Model) -> keras.Model:
    """A compiled model like this one that shares no layer with it. Its weights are not copied."""
    custom = {type(layer).__name__: type(layer) for layer in layers_of(model)}
    used = keras.tree.flatten(
        [model.loss, model.metrics, getattr(model._compile_metrics, "_user_metrics", None)]
    )
    custom |= {
        getattr(u, "__name__", type(u).__name__): u if hasattr(u, "__name__") else type(u)
        for u in used
        if callable(u)
    }
    with _seeded(0):
        config = keras.saving.serialize_keras_object(model)
        return keras.saving.deserialize_keras_object(config, custom, safe_mode=False)
