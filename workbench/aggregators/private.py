"""The mean with user-level differential privacy.

McMahan et al., "Learning Differentially Private Recurrent Language Models" (2018), with the
adaptive clip of Andrew et al. (2021).
"""

import dataclasses
from typing import ClassVar

from keras import ops

from workbench.aggregators import base, bounds
from workbench.aggregators.base import Aggregate, AggregationFactory, Message, Privacy, Sender
from workbench.aggregators.bounds import AdaptiveBound, Bound
from workbench.aggregators.robust import ZEROING_BOUND, UnweightedZeroing
from workbench.backend import Tensor, Tree, keys, trees
from workbench.checks import check_flag, check_number, warn

PRIVATE_BOUND = AdaptiveBound(0.1, 0.5)


@dataclasses.dataclass(frozen=True)
class PrivateMean(base.UnweightedAggregationFactory):
    noise_multiplier: float
    clients_per_round: float
    clip: Bound
    count_stddev: float | None  # None if the clip is fixed, so that no count is released.
    _hparam_paths: ClassVar = {"clip": "clip.limit"}

    def __post_init__(self) -> None:
        check_number("noise_multiplier", self.noise_multiplier, at_least=0)
        _count_stddev(self.noise_multiplier, self.clients_per_round, self.clip, self.count_stddev)

    @property
    def hparams(self) -> tuple[str, ...]:  # type: ignore[override]
        count = () if self.count_stddev is None else ("count_stddev",)
        return "noise_multiplier", *count

    @property
    def privacy(self) -> Privacy:
        return Privacy(self.noise_multiplier, self.clients_per_round)

    @property
    def value_noise_multiplier(self) -> float:
        """What is left for the sum, once the count has had its share of the budget."""
        z, s = self.noise_multiplier, self.count_stddev
        return z if s is None else z * (1 - (z / (2 * s + 1e-30)) ** 2) ** -0.5  # Both may be 0.

    def initialize(self, specs: Tree) -> Tree:
        return self.clip.initialize()

    def encode(self, state: Tree, value: Tree, sender: Sender) -> Message:
        norm = trees.norm(value)
        # Votes of -1/2 and 1/2 move the count half as far as 0 and 1 would when a client joins.
        vote = self.clip.vote(state, norm) - 0.5
        return Message((bounds.clipped(value, norm, self.clip.value(state)), vote))

    def decode(self, state: Tree, total: Message, key: Tensor) -> Aggregate:
        (value, votes), bound, m = total.summed, self.clip.value(state), self.clients_per_round
        stddev = self.value_noise_multiplier * bound

        def noisy_mean(number: int, x: Tensor) -> Tensor:
            noise = stddev * keys.normal(keys.fold(key, number), tuple(x.shape))
            return (x + ops.cast(noise, x.dtype)) / m

        numbered = enumerate(trees.leaves(value), 1)
        result = trees.refill(value, (noisy_mean(*leaf) for leaf in numbered))
        if self.count_stddev is not None:
            votes = votes + self.count_stddev * keys.normal(keys.fold(key, 0), ())
            state = self.clip.next(state, ops.clip(votes / m + 0.5, 0.0, 1.0))
        return Aggregate(state, result, {"clipping_norm": bound, "noise_stddev": stddev / m})


class ZeroedPrivateMean(UnweightedZeroing):
    """Adaptive zeroing around a private mean, as TensorFlow Federated has it.

    The bound follows a count without noise. One client can so move it, and with that decide whether
    all the others are zeroed. The noise on the sum does not hide that, so it counts as none.
    """

    inner: PrivateMean
    hides_counts = False

    @property
    def privacy(self) -> Privacy:
        return Privacy(0.0, self.inner.clients_per_round)

    def decode(self, state: Tree, total: Message, key: Tensor) -> Aggregate:
        out, (_, counts) = super().decode(state, total, key), total.summed
        # A private mean also decodes a round without clients, which has no quantile to follow.
        stay, move = state["bound"], out.state["bound"]
        bound = trees.map(lambda a, b: ops.where(counts["clients"] > 0, a, b), move, stay)
        return out._replace(state={**out.state, "bound": bound})


def dp_aggregator(
    noise_multiplier: float,
    clients_per_round: float,
    zeroing: bool = False,
    *,
    clip: float | AdaptiveBound = PRIVATE_BOUND,
    count_stddev: float | None = None,
) -> AggregationFactory:
    """A noisy mean, from which little can be learnt about any one client's data.

    That promise is *differential privacy*, and `run.history.epsilon` measures it: the smaller, the
    more private. `wb.calibrate_noise` defines epsilon, and finds the noise for a given one. Every
    client counts the same, so use a `build_unweighted_` builder.

    Each update v is *clipped*: scaled down to a Euclidean norm of at most C. Each element of the
    sum then gets Gaussian noise, with z the noise multiplier and m the clients per round:

        (sum(v * min(1, C / norm(v))) + noise of standard deviation z * C) / m

    By default C adapts, for which the server counts the clients within it. That count needs noise
    too, of deviation s. So that both together cost what z alone would, the sum's noise rises to

        C / sqrt(1 / z² - 1 / (2s)²)                 which needs z < 2s

    `run.history` gains `clipping_norm`, which is C, and `noise_stddev`, the noise on the mean. The
    guarantee covers those and the server's weights and state. It does not cover `run.clients`,
    metrics or the state that clients keep, and it fails against anyone who knows the run's seed.

    McMahan et al. (2018), "Learning Differentially Private Recurrent Language Models",
    https://arxiv.org/abs/1710.06963, but without that paper's weights for clients. The adaptive
    clip is from Andrew et al. (2021), "Differentially Private Learning with Adaptive Clipping",
    https://arxiv.org/abs/1905.03871.

    Args:
        noise_multiplier: z, at least 0. At 0 there is no privacy.
        clients_per_round: m, as in `wb.train`, or the average under `wb.samplers.Poisson`. It is
            the divisor however many clients report, since their true number is private too.
        zeroing: Whether to replace extreme updates by zeros first, as `robust_aggregator` does and
            as TensorFlow Federated does by default. That bound adapts without noise, which voids
            the guarantee, so epsilon is then infinite. A fixed bound keeps it:
            `wb.aggregators.zeroing(dp_aggregator(z, m), 21.0)`.
        clip: C. A number fixes it. The default is an `AdaptiveBound` that starts at 0.1 and seeks
            the median of the norms.
        count_stddev: s, for an adaptive clip only. The default, 0.05 * m, needs m above 10 * z.
            With fewer clients, raise it or fix the clip.

    Example:
        An update of zeros leaves only the noise, whose deviation is 2 * 0.5 / 10:

        >>> import workbench as wb
        >>> import numpy as np
        >>> private = wb.aggregators.dp_aggregator(2.0, clients_per_round=10, clip=0.5)
        >>> update = np.zeros(10_000, "float32")
        >>> state = private.initialize(update)
        >>> message = private.encode(state, update, sender=None)
        >>> _, result, measured = private.decode(state, message, wb.keys.derive(0, "example"))
        >>> round(float(np.std(result)), 2), round(float(measured["noise_stddev"]), 2)
        (0.1, 0.1)
    """
    check_number("noise_multiplier", noise_multiplier, at_least=0)
    check_number("clients_per_round", clients_per_round, above=0)
    check_flag("zeroing", zeroing)
    z, m, bound = float(noise_multiplier), float(clients_per_round), bounds.as_bound("clip", clip)
    private = PrivateMean(z, m, bound, _count_stddev(z, m, bound, count_stddev))
    if zeroing and z:
        warn(
            "zeroing=True adapts its bound to the clients' updates without noise, which voids the "
            "privacy guarantee, so epsilon will be infinite. To keep it, leave zeroing out, and "
            "zero at a fixed bound: wb.aggregators.zeroing(dp_aggregator(...), 21.0)."
        )
    return ZeroedPrivateMean(private, ZEROING_BOUND) if zeroing else private


def _count_stddev(z: float, m: float, bound: Bound, count_stddev: float | None) -> float | None:
    """The checked noise on the clip's count, or None if the clip is fixed."""
    if not isinstance(bound, AdaptiveBound):
        if count_stddev is not None:
            raise ValueError("A fixed clip releases no count, so leave count_stddev out.")
        return None
    if count_stddev is None:
        count_stddev = m / 20 if z else 0.0
    check_number("count_stddev", count_stddev, at_least=0)
    if z and z >= 2 * count_stddev:
        raise ValueError(
            f"With noise_multiplier={z:g}, the adaptive clip's count (noise {count_stddev:g}) "
            "would use up the whole budget. Fix the clip, as in clip=1.0, or pass a count_stddev "
            f"above {z / 2:g}, such as {z:g}. The default needs over {10 * z:g} clients per round."
        )
    return float(count_stddev)
