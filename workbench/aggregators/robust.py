"""Zeroing and clipping, which limit what one client's update can do."""

import abc
import math
from typing import ClassVar

from keras import ops

from workbench.aggregators import base, bounds
from workbench.aggregators.averaging import mean
from workbench.aggregators.base import Aggregate, AggregationFactory, Message, Sender
from workbench.aggregators.bounds import AdaptiveBound
from workbench.aggregators.stage import BoundedStage, wrap
from workbench.backend import Tensor, Tree, trees
from workbench.checks import check_flag

ZEROING_BOUND = AdaptiveBound(10.0, 0.98, rate=math.log(10), multiplier=2.0, increment=1.0)
CLIPPING_BOUND = AdaptiveBound(1.0, 0.8)


class _Limit(BoundedStage):
    measured: ClassVar[tuple[str, str]]

    @abc.abstractmethod
    def limit(self, value: Tree, bound: Tensor) -> tuple[Tree, Tensor]:
        """The value within the bound, and its norm before."""

    def encode(self, state: Tree, value: Tree, sender: Sender) -> Message:
        value, norm = self.limit(value, self.bound.value(state["bound"]))
        summed, stacked = self.inner.encode(state["inner"], value, sender)
        return Message((summed, self.counts(state, norm)), stacked)

    def decode(self, state: Tree, total: Message, key: Tensor) -> Aggregate:
        summed, counts = total.summed
        inner = self.inner.decode(state["inner"], Message(summed, total.stacked), key)
        return self.conclude(state, counts, inner, self.measured)


class _Zeroing(_Limit):
    measured = ("zeroing_norm", "num_zeroed")

    def limit(self, value: Tree, bound: Tensor) -> tuple[Tree, Tensor]:
        norm = bounds.largest(value)
        return trees.map(lambda x: ops.where(norm <= bound, x, ops.zeros_like(x)), value), norm


class _Clipping(_Limit):
    measured = ("clipping_norm", "num_clipped")
    _hparam_paths: ClassVar = {"clip": "bound.limit"}

    def limit(self, value: Tree, bound: Tensor) -> tuple[Tree, Tensor]:
        norm = trees.norm(value)
        return bounds.clipped(value, norm, bound), norm


class WeightedZeroing(_Zeroing, base.WeightedAggregationFactory): ...


class UnweightedZeroing(_Zeroing, base.UnweightedAggregationFactory): ...


class WeightedClipping(_Clipping, base.WeightedAggregationFactory): ...


class UnweightedClipping(_Clipping, base.UnweightedAggregationFactory): ...


def zeroing(
    inner: AggregationFactory, bound: float | AdaptiveBound = ZEROING_BOUND
) -> AggregationFactory:
    """`inner`, with zeros in place of any update that has an extreme element.

    It guards against clients whose data is corrupt or whose training has diverged. With v the
    update, all of its tensors together:

        v if max(|v|) <= bound else 0

    A zeroed client keeps its weight, and so pulls a mean towards 0. `run.history` gains the columns
    `zeroing_norm`, which is the round's bound, and `num_zeroed`.

    Args:
        inner: The aggregator that gets the updates next. The result is weighted if this one is.
        bound: A number, or an `AdaptiveBound`. The default, TensorFlow Federated's, is 2C + 1,
            where C starts at 10 and seeks the max(|v|) that 98% of the clients stay within.

    Example:
        The second update is zeroed, and still counts in the mean:

        >>> import workbench as wb
        >>> import numpy as np
        >>> zeroing = wb.aggregators.zeroing(wb.aggregators.mean(weighted=False), bound=10.0)
        >>> updates = np.float32([[2, 4], [1, -99]])
        >>> state = zeroing.initialize(updates[0])
        >>> a, b = (zeroing.encode(state, update, sender=None) for update in updates)
        >>> _, result, measurements = zeroing.decode(state, wb.trees.add(a, b), key=None)
        >>> np.array(result).tolist(), int(measurements["num_zeroed"])
        ([1.0, 2.0], 1)
    """
    return wrap(inner, WeightedZeroing, UnweightedZeroing, bounds.as_bound("bound", bound))


def clipping(
    inner: AggregationFactory, bound: float | AdaptiveBound = CLIPPING_BOUND
) -> AggregationFactory:
    """`inner`, with each update that is too long scaled down, in the same direction.

    That limits how far one client can move the model. With v the update, and its *norm* the root of
    the sum of the squares of all its elements:

        v * min(1, bound / norm)

    `run.history` gains the columns `clipping_norm`, which is the round's bound, and `num_clipped`.

    The bound adapts as in Andrew et al. (2021), "Differentially Private Learning with Adaptive
    Clipping", https://arxiv.org/abs/1905.03871, but without noise. For privacy, use
    `dp_aggregator`.

    Args:
        inner: The aggregator that gets the updates next. The result is weighted if this one is.
        bound: A number, or an `AdaptiveBound`. The default, TensorFlow Federated's, starts at 1 and
            seeks the norm that 80% of the clients stay within.

    Example:
        The only client's update has the norm 5, so it is halved:

        >>> import workbench as wb
        >>> import numpy as np
        >>> clipping = wb.aggregators.clipping(wb.aggregators.mean(weighted=False), bound=2.5)
        >>> update = np.float32([3, 4])
        >>> state = clipping.initialize(update)
        >>> message = clipping.encode(state, update, sender=None)
        >>> np.round(clipping.decode(state, message, key=None).result, 4).tolist()
        [1.5, 2.0]
    """
    return wrap(inner, WeightedClipping, UnweightedClipping, bounds.as_bound("bound", bound))


def robust_aggregator(
    *, zeroing: bool = True, clipping: bool = True, weighted: bool = True
) -> AggregationFactory:
    """A mean that a few wild updates cannot ruin, and that needs no tuning.

        zeroing(clipping(mean(weighted)))

    First, an update with an extreme element is replaced by zeros. Then an update is scaled down if
    it is longer than a bound, which seeks the length that 80% of the clients stay within. Both
    bounds adapt from round to round, with TensorFlow Federated's settings; see `AdaptiveBound`.
    Harmful updates of an ordinary size pass. Against those, try `median`, `trimmed_mean` or `krum`.

    `run.history` gains `zeroing_norm`, `num_zeroed`, `clipping_norm` and `num_clipped`.

    Args:
        zeroing: Whether to replace extreme updates by zeros.
        clipping: Whether to scale long updates down.
        weighted: Whether a client counts by its examples. False suits `build_unweighted_` builders.

    Example:
        In the first round, updates are zeroed beyond 21 and clipped to 1. So these become 1 and 0:

        >>> import workbench as wb
        >>> import numpy as np
        >>> robust, updates = wb.aggregators.robust_aggregator(weighted=False), np.float32([4, 1e6])
        >>> state = robust.initialize(updates[0])
        >>> a, b = (robust.encode(state, update, sender=None) for update in updates)
        >>> round(float(robust.decode(state, wb.trees.add(a, b), key=None).result), 4)
        0.5
    """
    return guarded(mean(weighted), zeroing, clipping)


def guarded(inner: AggregationFactory, zero: bool, clip: bool) -> AggregationFactory:
    """`inner` behind adaptive zeroing and clipping, as far as they are wanted."""
    check_flag("zeroing", zero)
    check_flag("clipping", clip)
    inner = clipping(inner) if clip else inner
    return zeroing(inner) if zero else inner
