"""Turns the weights and gradients that callers hold into dense tensors that match."""

from typing import Any

import keras
import numpy as np
from keras import ops, tree

Tensor = Any
Nest = Any


def dtype_of(value: Any) -> str:
    """The name of the type of a tensor, an array, a spec or a Python number."""
    if hasattr(value, "dtype"):
        return keras.backend.standardize_dtype(value.dtype)
    return "int32" if isinstance(value, int) else "float32"


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def as_tensor(value: Any, dtype: str) -> Tensor:
    """`value` as a tensor of that type. A tensor that already has it adds no op to a graph."""
    if isinstance(value, int | float):
        return ops.convert_to_tensor(np.asarray(value, dtype))
    tensor = ops.convert_to_tensor(value)
    return tensor if dtype_of(tensor) == dtype else ops.cast(tensor, dtype)


def leaves_like(weights: Nest, other: Nest, name: str) -> list[Any]:
    """The leaves of `other` in the order of the weights. Lists and tuples count as alike."""
    paths = [path for path, _ in tree.flatten_with_path(weights)]
    leaves = dict(tree.flatten_with_path(other))
    if leaves.keys() != set(paths):
        raise ValueError(
            f"The weights do not fit {name}: they are nested as {_outline(weights)}, and {name} "
            f"as {_outline(other)}. Pass the same nest to initialize and to next."
        )
    return [leaves[path] for path in paths]


def pair_up(weights: Nest, gradients: Nest) -> list[tuple[Tensor, Tensor | None]]:
    """Each weight with its dense gradient, or with None where it has none."""
    flat = zip(tree.flatten(weights), leaves_like(weights, gradients, "the gradients"), strict=True)
    return [_pair(index, weight, gradient) for index, (weight, gradient) in enumerate(flat)]


def _pair(index: int, weight: Any, gradient: Any) -> tuple[Tensor, Tensor | None]:
    weight = ops.convert_to_tensor(weight)
    if "float" not in dtype_of(weight):
        raise TypeError(f"Weight {index} is {dtype_of(weight)}; cast it to a floating-point type.")
    if gradient is None:
        return weight, None
    if hasattr(gradient, "indices") and hasattr(gradient, "dense_shape"):  # tf.IndexedSlices
        rows = ops.expand_dims(gradient.indices, -1)
        gradient = ops.scatter(rows, gradient.values, shape_of(weight))
    gradient = as_tensor(gradient, dtype_of(gradient if hasattr(gradient, "dtype") else weight))
    if not _same_shape(weight, gradient):
        raise ValueError(
            f"Weight {index} has shape {shape_of(weight)} and its gradient {shape_of(gradient)}. "
            "Pass one gradient for each weight, in the same order and of the same shape."
        )
    return weight, gradient


def _same_shape(weight: Tensor, gradient: Tensor) -> bool:
    """Whether the shapes agree, as far as they are known while tracing."""
    if getattr(gradient.shape, "rank", 0) is None:
        return True
    ours, theirs = shape_of(weight), shape_of(gradient)
    return len(ours) == len(theirs) and all(
        a == b or None in (a, b) for a, b in zip(ours, theirs, strict=True)
    )


def _outline(nest: Nest) -> str:
    return repr(tree.map_structure(lambda _: "*", nest)).replace("'*'", "*")
