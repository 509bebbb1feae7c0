"""Stand-ins for stock layers that XLA computes slowly on a CPU. Each gives the layer's values."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from workbench.backend import Tensor, engine

_MOST_UNITS, _LEAST_INPUTS = 32, 256
_LARGEST_BAND = 2**16  # Elements. Beyond it TensorFlow's kernels win, over patches too.
_LARGEST_FULL_BAND = 2**18  # The same where a third or more of them are not zero.


def of(layer: keras.Layer) -> tuple[Callable[..., Tensor], str] | None:
    """The function that does one of the layer's methods faster here, and that method's name."""
    kind = type(layer)
    if kind is keras.layers.Conv2D and (layer.data_format, layer.groups) == ("channels_last", 1):
        return convolve, "convolution_op"
    if kind is keras.layers.MaxPooling2D and _is_tiled(layer):
        return pool, "call"
    return (dense, "call") if kind is keras.layers.Dense and _is_narrow(layer) else None


def _is_tiled(layer: keras.Layer) -> bool:
    plain = (layer.padding, layer.data_format) == ("valid", "channels_last")
    return plain and layer.pool_size == layer.strides and max(layer.pool_size) <= 3


def pool(layer: keras.Layer, inputs: Tensor) -> Tensor:
    """Max pooling with a cheaper gradient. Without it, LeNet takes 1.3 times as long."""
    if None in inputs.shape[1:]:
        return type(layer).call(layer, inputs)
    return engine.max_pool(inputs, layer.pool_size)


def _is_narrow(layer: keras.Layer) -> bool:
    plain = layer.built and layer.compute_dtype == "float32" and layer.quantization_mode is None
    return plain and layer.units <= _MOST_UNITS and layer.kernel.shape[0] >= _LEAST_INPUTS


def dense(layer: keras.Layer, inputs: Tensor, training: bool | None = None) -> Tensor:
    """A layer of few units on wide inputs. Without it, logreg takes 1.2 times as long."""
    is_sparse = hasattr(inputs, "indices") or hasattr(inputs, "values")  # Or ragged.
    if is_sparse or len(inputs.shape) != 2 or inputs.dtype != "float32":
        return type(layer).call(layer, inputs, training)
    outputs = engine.narrow_product(inputs, ops.convert_to_tensor(layer.kernel))
    outputs = outputs if layer.bias is None else ops.add(outputs, layer.bias)
    return outputs if layer.activation is None else layer.activation(outputs)


def convolve(layer: keras.Layer, inputs: Tensor, kernel: Tensor) -> Tensor:
    """A small convolution as one matrix product. Without it, LeNet takes 1.6 times as long.

    Inside a loop XLA computes a convolution's gradients element by element. But each row of the
    output is a linear function of the few input rows under the kernel, through a banded matrix that
    holds the kernel once for each position. Its zeros are wasted work, yet a matrix product is what
    a CPU does best.
    """
    if None in inputs.shape[1:]:
        return type(layer).convolution_op(layer, inputs, kernel)
    (height, width), (down, across, channels, filters) = inputs.shape[1:3], kernel.shape
    rows, columns = taps_of(layer, 0, height), taps_of(layer, 1, width)
    shape = down * width * channels, len(columns) * filters
    if shape[0] * shape[1] > (_LARGEST_FULL_BAND if width <= 3 * across else _LARGEST_BAND):
        return type(layer).convolution_op(layer, inputs, kernel)

    reads = ops.cast(np.arange(width)[:, None, None] == columns, inputs.dtype)
    band = ops.einsum("wok,dkcf->dwcof", reads, ops.convert_to_tensor(kernel))
    above, below = max(0, -rows.min()), max(0, rows.max() + 1 - height)
    x = ops.reshape(inputs, (-1, height, width * channels))
    x = ops.pad(x, ((0, 0), (above, below), (0, 0)))
    under = [x[:, tap[0] : tap[-1] + 1 : layer.strides[0]] for tap in (rows + above).T.tolist()]
    product = ops.reshape(ops.concatenate(under, -1), (-1, shape[0])) @ ops.reshape(band, shape)
    return ops.reshape(product, (-1, len(rows), len(columns), filters))


def taps_of(layer: keras.Layer, axis: int, size: int) -> np.ndarray:
    """For each output position, the input positions under the kernel. Padding is out of range."""
    stride, offsets = layer.strides[axis], np.arange(layer.kernel_size[axis])
    offsets *= layer.dilation_rate[axis]
    if layer.padding == "valid":
        return np.arange(0, size - offsets[-1], stride)[:, None] + offsets
    taps = np.arange(0, size, stride)[:, None] + offsets
    return taps - max(0, taps.max() + 1 - size) // 2
