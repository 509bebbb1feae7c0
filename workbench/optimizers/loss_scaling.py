"""Dynamic loss scaling (Micikevicius et al., "Mixed Precision Training", 2018)."""

from dataclasses import dataclass

from keras import ops, tree

from workbench.optimizers.base import Optimizer, State
from workbench.optimizers.tensors import Nest, Tensor, as_tensor, dtype_of, pair_up
from workbench.optimizers.wrapper import Wrapper, inner_of


@dataclass(frozen=True)
class LossScaled(Wrapper):
    initial_scale: float
    increment_period: int
    multiplier: float

    own_hparams = ("increment_period", "multiplier")

    def initialize(self, specs: Nest) -> State:
        state = super().initialize(specs)
        if self.optimizer.loss_scale(inner_of(state)) is not None:
            raise ValueError("This optimizer scales the loss already; apply scale_loss once.")
        return {
            **state,
            "increment_period": as_tensor(self.increment_period, "int32"),
            "loss_scale": as_tensor(self.initial_scale, dtype_of(state["multiplier"])),
            "good_steps": as_tensor(0, "int32"),
            "skipped_steps": as_tensor(0, "int32"),
        }

    def next(self, state: State, weights: Nest, gradients: Nest) -> tuple[State, Nest]:
        pairs = pair_up(weights, gradients)
        finite = ops.convert_to_tensor(True)
        for _, g in pairs:
            if g is not None:
                finite = finite & ops.all(ops.isfinite(g))
        weights = tree.pack_sequence_as(weights, [w for w, _ in pairs])
        stepped = self.step_inner(
            state, weights, tree.pack_sequence_as(weights, [g for _, g in pairs])
        )
        # A select, not a branch, so that clients can be vectorised.
        state, weights = tree.map_structure(
            lambda new, old: old if new is old else ops.where(finite, new, old),
            stepped,
            (state, weights),
        )
        return {**state, **_adapted(state, finite)}, weights

    def loss_scale(self, state: State) -> Tensor:
        return state["loss_scale"]


def _adapted(state: State, finite: Tensor) -> State:
    scale, good_steps = state["loss_scale"], state["good_steps"] + 1
    due = good_steps >= state["increment_period"]
    raised, lowered = scale * state["multiplier"], ops.maximum(scale / state["multiplier"], 1)
    return {
        "loss_scale": ops.where(
            finite, ops.where(due & ops.isfinite(raised), raised, scale), lowered
        ),
        "good_steps": good_steps * ops.cast(finite & ~due, "int32"),
        "skipped_steps": state["skipped_steps"] + ops.cast(~finite, "int32"),
    }


def scale_loss(
    optimizer: Optimizer,
    initial_scale: float = 2.0**15,
    increment_period: int = 2000,
    multiplier: float = 2.0,
) -> Optimizer:
    """`optimizer`, with a loss scale that keeps float16 gradients from underflowing.

    The caller differentiates `loss * loss_scale(state)`, divides the gradients by the scale, and
    passes those to `next`; a federated client does so by itself. If they are not finite, `next`
    leaves the weights and the inner state alone and divides the scale by `multiplier`, down to 1.
    After `increment_period` finite steps in a row, it multiplies the scale by `multiplier`.

    A client starts from `initial_scale` in every round. If it takes only a few steps, choose a
    scale that does not overflow, or it spends them all on lowering it.

    >>> from workbench.optimizers import build_sgdm
    >>> sgd = scale_loss(build_sgdm(0.5), initial_scale=8)
    >>> state, w = sgd.next(sgd.initialize(1.0), 1.0, float("inf"))
    >>> float(w), float(sgd.loss_scale(state))
    (1.0, 4.0)
    """
    return LossScaled(optimizer, initial_scale, increment_period, multiplier)
