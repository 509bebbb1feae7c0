"""The methods of Keras's layers that are replaced while a model runs here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from workbench.runtime import batch_norm, convolution, dense, dropout, pooling
from workbench.runtime.trees import Tensor


def of(layer: keras.Layer, freeze: bool, count: Tensor) -> tuple[Callable[..., Any], str] | None:
    """What stands in for one of the layer's methods, and that method's name.

    `freeze` stops batch normalisation, and `count` is the number of real rows in a padded batch.
    """
    if dropout.is_stock(layer):
        return partial(dropout.call, layer), "call"
    if pooling.is_tiled(layer):
        return partial(pooling.call, layer), "call"
    if convolution.is_plain(layer):
        return partial(convolution.convolve, layer), "convolution_op"
    if dense.is_narrow(layer):
        return partial(dense.call, layer), "call"
    if freeze and isinstance(layer, keras.layers.BatchNormalization):
        return partial(_infer, layer.call), "call"
    if count is not None and batch_norm.is_stock(layer):
        return partial(batch_norm.moments, layer, count), "_moments"
    return None


def _infer(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return call(*args, **{**kwargs, "training": False})
