"""Centred clipping: each update is held within a radius of the last round's result.

Karimireddy et al., "Learning from History for Byzantine Robust Optimization" (2021).
"""

from typing import ClassVar

from workbench.aggregators import base, bounds
from workbench.aggregators.averaging import mean
from workbench.aggregators.base import Aggregate, AggregationFactory, Message, Sender
from workbench.aggregators.bounds import AdaptiveBound
from workbench.aggregators.robust import guarded
from workbench.aggregators.stage import BoundedStage, wrap
from workbench.backend import Tensor, Tree, trees

CENTERED_BOUND = AdaptiveBound(1.0, 0.5)


class _CenteredClipping(BoundedStage):
    _hparam_paths: ClassVar = {"radius": "bound.limit"}

    def initialize(self, specs: Tree) -> Tree:
        return super().initialize(specs) | {"center": trees.leaves(trees.zeros_like(specs))}

    def encode(self, state: Tree, value: Tree, sender: Sender) -> Message:
        offset = trees.subtract(value, trees.refill(value, state["center"]))
        norm = trees.norm(offset)
        offset = bounds.clipped(offset, norm, self.bound.value(state["bound"]))
        summed, _ = self.inner.encode(state["inner"], offset, sender)
        return Message((summed, self.counts(state, norm)))

    def decode(self, state: Tree, total: Message, key: Tensor) -> Aggregate:
        summed, counts = total.summed
        inner = self.inner.decode(state["inner"], Message(summed), key)
        new, step, measured = self.conclude(state, counts, inner, ("radius", "num_beyond_radius"))
        center = trees.add(trees.refill(step, state["center"]), step)
        return Aggregate(new | {"center": trees.leaves(center)}, center, measured)


class WeightedCenteredClipping(_CenteredClipping, base.WeightedAggregationFactory): ...


class UnweightedCenteredClipping(_CenteredClipping, base.UnweightedAggregationFactory): ...


def centered_clipping(
    bound: float | AdaptiveBound = CENTERED_BOUND,
    *,
    zeroing: bool = False,
    clipping: bool = False,
    weighted: bool = False,
) -> AggregationFactory:
    """A mean of updates that were each pulled to within a radius of the last round's result.

    `clipping` limits an update's distance from 0. This limits its distance from the *centre* v,
    which is where honest updates are expected. v starts at 0. With d_i the updates, a round returns
    the new v:

        v += mean((d_i - v) * min(1, bound / norm(d_i - v)))

    So each of n clients moves v by at most bound / n a round. It needs only sums, and is the one
    robust rule that can go inside `secure_sum`. `run.history` gains `radius`, which is the round's
    bound, and `num_beyond_radius`.

    Karimireddy, He and Jaggi (2021), "Learning from History for Byzantine Robust Optimization",
    https://arxiv.org/abs/2012.10333. Their guarantee needs clients that send a running mean of
    their gradients, which is not added here. The adaptive radius is not theirs.

    Args:
        bound: The radius: a number, about the distance between honest updates, or an
            `AdaptiveBound`. The default starts at 1 and seeks the median distance from v. A number
            is the hyperparameter "radius".
        zeroing: Whether to replace extreme updates by zeros first, as `robust_aggregator` does.
        clipping: Whether to scale long updates down first, likewise.
        weighted: Whether a client counts by its examples, for a `build_weighted_` builder. By
            default all count the same, as in `median`.

    Example:
        The only client keeps sending 5, and the result follows by 2 a round:

        >>> import workbench as wb
        >>> import numpy as np
        >>> rule, update = wb.aggregators.centered_clipping(bound=2.0), np.float32(5)
        >>> state = rule.initialize(update)
        >>> for _ in range(3):
        ...     state, result, _ = rule.decode(state, rule.encode(state, update, None), key=None)
        ...     print(round(float(result), 4))
        2.0
        4.0
        5.0
    """
    radius = bounds.as_bound("bound", bound)
    rule = wrap(mean(weighted), WeightedCenteredClipping, UnweightedCenteredClipping, radius)
    return guarded(rule, zeroing, clipping)
