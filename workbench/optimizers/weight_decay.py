"""Weight decay as a term of the gradient."""

from dataclasses import dataclass

from keras import tree

from workbench.optimizers.base import Optimizer, State
from workbench.optimizers.tensors import Nest, as_tensor, dtype_of, pair_up
from workbench.optimizers.wrapper import Wrapper


@dataclass(frozen=True)
class WeightDecay(Wrapper):
    weight_decay: float

    own_hparams = ("weight_decay",)

    def next(self, state: State, weights: Nest, gradients: Nest) -> tuple[State, Nest]:
        decay = state["weight_decay"]
        decayed = [
            None if g is None else g + as_tensor(decay * as_tensor(w, dtype_of(decay)), dtype_of(g))
            for w, g in pair_up(weights, gradients)
        ]
        return self.step_inner(state, weights, tree.pack_sequence_as(weights, decayed))


def add_weight_decay(optimizer: Optimizer, weight_decay: float) -> Optimizer:
    """`optimizer`, following `g + weight_decay * w`, as PyTorch's SGD does.

    The decay passes through momentum and preconditioners; `build_adamw` has the decoupled kind.

    >>> from workbench.optimizers import build_sgdm
    >>> sgd = add_weight_decay(build_sgdm(0.5), 0.25)
    >>> state, w = sgd.next(sgd.initialize(4.0), 4.0, 1.0)
    >>> float(w)
    3.0
    """
    return WeightDecay(optimizer, weight_decay)
