"""Looking inside a Keras model, and standing in for its methods."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras


class ModelError(ValueError):
    """The model cannot be trained as asked, whatever the data."""


def layers_of(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and every layer inside it, each once."""
    return list(layer._flatten_layers())


def stock_name(thing: object) -> str | None:
    """The name of a function, or of an object's class, if Keras itself defines it."""
    named: Any = thing if hasattr(thing, "__name__") else type(thing)
    return named.__name__ if str(named.__module__).startswith("keras.") else None


def overrides(model: keras.Model, method: str) -> bool:
    """Whether the model, or its class, has a method of its own in place of Keras's."""
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


@contextlib.contextmanager
def calling(owner: Any, call: Callable[..., Any], method: str = "call") -> Iterator[None]:
    """Inside, `call` stands in for a method. The user may hold its owner, so that is undone."""
    before = vars(owner).get(method)
    vars(owner)[method] = call
    try:
        yield
    finally:
        del vars(owner)[method]
        if before is not None:
            vars(owner)[method] = before
