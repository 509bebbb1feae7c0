"""Compressed uploads."""

import dataclasses
from typing import ClassVar

from workbench.aggregators import base
from workbench.aggregators.averaging import mean
from workbench.aggregators.base import AggregationFactory, Message, Sender
from workbench.aggregators.codecs import Codec, Quantizer, Signs, Sparsifier
from workbench.aggregators.robust import guarded
from workbench.aggregators.stage import Stage, split, wrap
from workbench.backend import Tree, trees


@dataclasses.dataclass(frozen=True)
class _Compression(Stage):
    codec: Codec
    _hparam_paths: ClassVar = {"bits": "codec.bits"}

    def encode(self, state: Tree, value: Tree, sender: Sender) -> Message:
        own, sender = split(sender)
        return self.inner.encode(state, self.codec.round_trip(value, own.key), sender)

    def num_bytes(self, specs: Tree) -> int:
        # An inner stage that codes the value again, such as a secure sum, decides what travels.
        inner = self.inner.num_bytes(specs)
        return self.codec.num_bytes(specs) if inner == trees.num_bytes(specs) else inner


class WeightedCompression(_Compression, base.WeightedAggregationFactory): ...


class UnweightedCompression(_Compression, base.UnweightedAggregationFactory): ...


def quantization(
    inner: AggregationFactory, bits: int = 8, *, threshold: int = 0
) -> AggregationFactory:
    """`inner`, with updates *quantised*: rounded to a few levels, so that they take fewer bits.

    Each tensor has 2**bits levels, evenly spaced from its least element to its greatest. An element
    x between the levels `low` and `high` is rounded at random, so that it is right on average:

        high with the probability (x - low) / (high - low), else low

    A tensor counts in `bytes_up` as `bits` for each element and 8 bytes for its range, or as its
    plain size if that is less. Nothing is really packed.

    Konečný et al. (2016), "Federated Learning: Strategies for Improving Communication Efficiency",
    https://arxiv.org/abs/1610.05492. The paper's random rotation before rounding is left out.

    Args:
        inner: The aggregator that gets the updates next. The result is weighted if this one is.
        bits: For each element, from 1 to 16.
        threshold: A tensor with at most this many elements is sent as it is.

    Example:
        With the levels 0, 1, 2 and 3, each 0.3 becomes 0 or 1, and their mean stays:

        >>> import workbench as wb
        >>> import numpy as np
        >>> coded = wb.aggregators.quantization(wb.aggregators.mean(weighted=False), bits=2)
        >>> update, key = np.float32([0, 3] + [0.3] * 1000), wb.keys.derive(0, "example")
        >>> message = coded.encode({}, update, wb.aggregators.Sender(1.0, key, key, 0, 1))
        >>> result = np.array(coded.decode({}, message, key=None).result)[2:]
        >>> np.unique(result).tolist(), round(float(result.mean()), 1)
        ([0.0, 1.0], 0.3)
    """
    return wrap(inner, WeightedCompression, UnweightedCompression, Quantizer(threshold, bits))


def top_k(inner: AggregationFactory, fraction: float, *, threshold: int = 0) -> AggregationFactory:
    """`inner`, with only the largest elements of each update sent, and zeros for the rest.

    Of each tensor, a client keeps the k elements that are furthest from 0:

        k = fraction * the tensor's number of elements, rounded up

    A tensor counts in `bytes_up` as a value and a 4-byte index for each element kept, or as its
    plain size if that is less. So in float32, only a fraction below a half saves anything.

    After Aji and Heafield (2017), "Sparse Communication for Distributed Gradient Descent",
    https://arxiv.org/abs/1704.05021. There, what is left out is added to the next update. Here it
    is lost, unless you wrap the result in `error_feedback`.

    Args:
        inner: The aggregator that gets the updates next. The result is weighted if this one is.
        fraction: The share of elements to keep, above 0 and at most 1.
        threshold: A tensor with at most this many elements is sent as it is.

    Example:
        >>> import workbench as wb
        >>> import numpy as np
        >>> sparse = wb.aggregators.top_k(wb.aggregators.mean(weighted=False), fraction=0.4)
        >>> update, key = np.float32([1, -5, 2, 4, 3]), wb.keys.derive(0, "example")
        >>> message = sparse.encode({}, update, wb.aggregators.Sender(1.0, key, key, 0, 1))
        >>> np.array(sparse.decode({}, message, key=None).result).tolist()
        [0.0, -5.0, 0.0, 4.0, 0.0]
    """
    return wrap(inner, WeightedCompression, UnweightedCompression, Sparsifier(threshold, fraction))


def scaled_sign(inner: AggregationFactory, *, threshold: int = 0) -> AggregationFactory:
    """`inner`, with one bit sent for each element: its sign. Each tensor x becomes

        mean(|x|) sign(x)

    A tensor counts in `bytes_up` as a bit for each element and 4 bytes for that mean, or as its
    plain size if that is less. One bit has no room for a 0, which so counts as positive. The result
    is biased, so use it inside `error_feedback`, whose paper it is from.

    Args:
        inner: The aggregator that gets the updates next. The result is weighted if this one is.
        threshold: A tensor with at most this many elements is sent as it is.

    Example:
        >>> import workbench as wb
        >>> import numpy as np
        >>> signs = wb.aggregators.scaled_sign(wb.aggregators.mean(weighted=False))
        >>> update, key = np.float32([1, -5, 3]), wb.keys.derive(0, "example")
        >>> message = signs.encode({}, update, wb.aggregators.Sender(1.0, key, key, 0, 1))
        >>> np.array(signs.decode({}, message, key=None).result).tolist()
        [3.0, -3.0, 3.0]
    """
    return wrap(inner, WeightedCompression, UnweightedCompression, Signs(threshold))


def compression_aggregator(
    *, zeroing: bool = True, clipping: bool = True, weighted: bool = True
) -> AggregationFactory:
    """A robust mean for which large tensors travel in 8 bits an element: a quarter of float32.

        zeroing(clipping(quantization(mean(weighted), bits=8, threshold=20_000)))

    An update with an extreme element is replaced by zeros, and a long one is scaled down, as in
    `robust_aggregator`. Each tensor of more than 20,000 elements is then rounded at random to 256
    levels, as in `quantization`. The settings are TensorFlow Federated's. A small model has no such
    tensor, and saves nothing: use `quantization` itself for it.

    Args:
        zeroing: Whether to replace extreme updates by zeros.
        clipping: Whether to scale long updates down.
        weighted: Whether a client counts by its examples. False suits `build_unweighted_` builders.

    Example:
        The bytes of a small tensor and of a large one, which has 8 more for its range:

        >>> import workbench as wb
        >>> import numpy as np
        >>> aggregator = wb.aggregators.compression_aggregator()
        >>> [aggregator.num_bytes(np.zeros(size, "float32")) for size in (1000, 100_000)]
        [4000, 100008]
    """
    return guarded(quantization(mean(weighted), 8, threshold=20_000), zeroing, clipping)
