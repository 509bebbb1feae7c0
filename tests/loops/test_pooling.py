import keras
import numpy as np
import pytest
from problems import needs_tensorflow

from workbench.runtime import pooling
from workbench.runtime.backend import engine


@needs_tensorflow
@pytest.mark.parametrize("size", [(2, 2), (3, 2), (1, 3)])
def test_values_and_gradients_are_those_of_keras_also_among_equals(size):
    layer, rng = keras.layers.MaxPooling2D(size), np.random.default_rng(0)
    x = keras.ops.convert_to_tensor(rng.integers(0, 3, (2, 7, 8, 3)), "float32")
    weights = rng.normal(size=layer(x).shape).astype("float32")

    def through(call):
        return engine.gradient(lambda x: (keras.ops.sum(call(x) * weights), call(x)), x)

    for ours, theirs in zip(through(lambda x: pooling.call(layer, x)), through(layer), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_other_poolings_are_left_to_keras():
    pool = keras.layers.MaxPooling2D
    assert not any(map(pooling.is_tiled, [pool(3, 2), pool(2, padding="same"), pool(8)]))
