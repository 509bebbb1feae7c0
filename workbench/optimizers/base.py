"""The protocol that every optimizer follows."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from workbench.optimizers.hparams import FINITE, NON_NEGATIVE, Range, checked
from workbench.optimizers.tensors import Nest, Tensor, as_tensor, dtype_of

State = dict[str, Any]


class Optimizer(ABC):
    """Two pure functions, `initialize` and `next`, and the state that passes between them.

    The state is a dict of tensors, or nests of them, that holds `learning_rate`. Its structure,
    shapes and types stay the same from step to step, so that compiled loops can carry it.
    """

    _ranges: ClassVar[Mapping[str, Range]] = {"learning_rate": NON_NEGATIVE}

    @abstractmethod
    def initialize(self, specs: Nest) -> State:
        """The first state, for a nest of things with `shape` and `dtype` (the weights will do)."""

    @abstractmethod
    def next(self, state: State, weights: Nest, gradients: Nest) -> tuple[State, Nest]:
        """The state and the weights after one step along true, unscaled gradients."""

    def get_hparams(self, state: State) -> dict[str, Tensor]:
        """The entries of the state that `set_hparams` may change: by default, the rate."""
        return {"learning_rate": state["learning_rate"]} if "learning_rate" in state else {}

    def set_hparams(self, state: State, hparams: Mapping[str, Any]) -> State:
        """The state with some of its hyperparameters replaced, by numbers or by tensors."""
        check_names(hparams, self.get_hparams(state))
        changed = {
            name: as_tensor(
                checked(name, value, self._ranges.get(name, FINITE)), dtype_of(state[name])
            )
            for name, value in hparams.items()
        }
        return {**state, **changed} if changed else state

    def loss_scale(self, state: State) -> Tensor | None:
        """What to multiply the loss by, and then divide its gradients by; None for no scaling."""
        return None


def check_names(names: Collection[str], known: Collection[str]) -> None:
    for name in sorted(names):
        if name not in known:
            raise ValueError(
                f"This optimizer has no hyperparameter {name!r}; "
                f"it has {', '.join(known) or 'none'}."
            )
