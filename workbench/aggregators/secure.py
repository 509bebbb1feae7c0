"""The arithmetic of secure summation. It is a simulation, and protects nobody.

After Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving Machine Learning"
(2017), without the key agreement. A client writes each number as signed digits in base 2¹⁶, one to
a 32-bit word, which leaves room for the carries of 65,535 clients. To each word it adds, modulo
2³², one mask that it shares with the client before it, and subtracts one that it shares with the
next. Each upload is then uniform, and the masks cancel in the sum.
"""

from keras import backend, ops

from workbench.aggregators import bounds
from workbench.aggregators.averaging import mean
from workbench.aggregators.base import (
    Aggregate,
    AggregationFactory,
    Message,
    Sender,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
)
from workbench.aggregators.bounds import AdaptiveBound
from workbench.aggregators.robust import guarded
from workbench.aggregators.stage import BoundedStage, split, wrap
from workbench.runtime import keys, trees
from workbench.runtime.trees import Tensor, Tree

SECURE_BOUND = AdaptiveBound(50.0, 0.95, rate=1.0, multiplier=2.0)
MOST_CLIENTS = 2**16 - 1
_BASE = 2.0**16
_SCALAR_BOUND = 2.0**31  # Scalars, such as weights and counts, get 64 bits over this range.


def _num_digits(is_scalar: bool) -> int:
    return 4 if is_scalar else 2


def to_digits(x: Tensor, bound: Tensor) -> Tensor:
    """`x`, clipped to the bound and quantised, as uint32 words along a new first axis."""
    is_scalar = len(x.shape) == 0
    x = ops.cast(x, "float32") / (_SCALAR_BOUND if is_scalar else bound)
    rest, digits = ops.clip(x, -1.0, 1.0) * (_BASE / 2), []
    for _ in range(_num_digits(is_scalar)):
        digits.append(ops.round(rest))
        rest = (rest - digits[-1]) * _BASE
    return ops.cast(ops.cast(ops.stack(digits), "int32"), "uint32")


def from_digits(words: Tensor, bound: Tensor) -> Tensor:
    """The float32 number that a sum of `to_digits` stands for."""
    *higher, x = ops.unstack(ops.cast(ops.cast(words, "int32"), "float32"))
    for digit in reversed(higher):
        x = digit + x / _BASE
    return x / (_BASE / 2) * (_SCALAR_BOUND if len(words.shape) == 1 else bound)


def masked(words: Tree, sender: Sender) -> Tree:
    """The words under masks that cancel over the round's cohort."""
    following = ops.mod(sender.position + 1, sender.cohort_size)
    pair = [keys.fold(sender.round_key, position) for position in (sender.position, following)]

    def mask(number: int, x: Tensor) -> Tensor:
        plus, minus = (keys.words(keys.fold(key, number), tuple(x.shape)) for key in pair)
        return x + plus - minus

    return trees.refill(words, (mask(*leaf) for leaf in enumerate(trees.leaves(words))))


class _SecureSum(BoundedStage):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.inner.streams:
            raise ValueError(
                f"{self.inner!r} needs each client's own value, and a secure sum reveals only the "
                "total. Wrap a mean, with zeroing and clipping for robustness."
            )
        inner = self.inner
        while inner is not None:
            if inner.is_secure:
                raise ValueError("There is a secure sum inside already. Keep only the outer one.")
            inner = getattr(inner, "inner", None)  # type: ignore[assignment]

    @property
    def is_secure(self) -> bool:
        return True

    def encode(self, state: Tree, value: Tree, sender: Sender) -> Message:
        own, sender = split(sender)
        summed, stacked = self.inner.encode(state["inner"], value, sender)
        norm = bounds.largest([x for x in trees.leaves(summed) if len(x.shape)])
        plain = summed, self.counts(state, norm), ops.ones((), "float32")
        bound = self.bound.value(state["bound"])
        words = masked(trees.map(lambda x: to_digits(x, bound), plain), own)
        dtypes = trees.map(lambda x: ops.zeros((0,), x.dtype), plain)  # Empty: nothing travels.
        return Message((words, dtypes), stacked)

    def decode(self, state: Tree, total: Message, key: Tensor) -> Aggregate:
        bound = self.bound.value(state["bound"])

        def restore(words: Tensor, like: Tensor) -> Tensor:
            x = from_digits(words, bound)
            return ops.cast(x if backend.is_float_dtype(like.dtype) else ops.round(x), like.dtype)

        summed, counts, size = trees.map(restore, *total.summed)
        inner = self.inner.decode(state["inner"], Message(summed), key)
        # With more clients the sum may have wrapped around, and NaN is better than a wrong number.
        valid = ops.where(size <= MOST_CLIENTS, 1.0, float("nan"))
        inner = inner._replace(result=trees.scale(inner.result, valid))
        return self.conclude(state, counts, inner, ("secure_range", "num_out_of_range"))

    def num_bytes(self, specs: Tree) -> int:
        return sum(4 * _num_digits(not len(s.shape)) * trees.size(s) for s in trees.leaves(specs))


class WeightedSecureSum(_SecureSum, WeightedAggregationFactory): ...


class UnweightedSecureSum(_SecureSum, UnweightedAggregationFactory): ...


def secure_sum(
    inner: AggregationFactory, bound: float | AdaptiveBound = SECURE_BOUND
) -> AggregationFactory:
    """Quantises and masks all that `inner` sends, so it goes outside every other stage.

    Each coordinate, after weighting, is clipped to the bound and rounded to a multiple of
    `bound / 2**31`. The sum of those multiples is exact.
    """
    return wrap(inner, WeightedSecureSum, UnweightedSecureSum, bounds.as_bound("bound", bound))


def secure_aggregator(
    *, zeroing: bool = True, clipping: bool = True, weighted: bool = True
) -> AggregationFactory:
    """`robust_aggregator` under a secure sum, which covers its weights and counts too."""
    return secure_sum(guarded(mean(weighted), zeroing, clipping))
