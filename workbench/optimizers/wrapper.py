"""What lets the wrappers nest in any order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from workbench.optimizers.base import Optimizer, State, check_names
from workbench.optimizers.hparams import check_fields, checked
from workbench.optimizers.tensors import Nest, Tensor, as_tensor, dtype_of


@dataclass(frozen=True)
class Wrapper(Optimizer):
    """An optimizer around another.

    Its state holds its own entries and, under `optimizer`, the inner state. The one copy of
    `learning_rate` moves to the top, so that it is in the same place however deep the nesting.
    """

    optimizer: Optimizer

    own_hparams: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            kind = type(self.optimizer)
            raise TypeError(
                "optimizer must be a wb.optimizers.Optimizer, such as "
                f"wb.optimizers.build_adam(0.001), not a {kind.__module__}.{kind.__name__}."
            )
        check_fields(self)

    def initialize(self, specs: Nest) -> State:
        inner = self.optimizer.initialize(specs)
        if not isinstance(inner, Mapping) or "learning_rate" not in inner:
            raise KeyError(
                "A wrapped optimizer must have a learning rate: its state must be a dict that "
                f"holds 'learning_rate', and that of {type(self.optimizer).__name__} is not."
            )
        dtype = dtype_of(inner["learning_rate"])
        own = {name: as_tensor(getattr(self, name), dtype) for name in self.own_hparams}
        return with_inner(own, inner)

    def step_inner(self, state: State, weights: Nest, gradients: Nest) -> tuple[State, Nest]:
        inner, weights = self.optimizer.next(inner_of(state), weights, gradients)
        return with_inner(state, inner), weights

    def get_hparams(self, state: State) -> dict[str, Tensor]:
        own = {public: state[name] for public, name in self._public_names(state).items()}
        return {**self.optimizer.get_hparams(inner_of(state)), **own}

    def set_hparams(self, state: State, hparams: Mapping[str, Any]) -> State:
        passed_on, own = dict(hparams), {}
        for public, name in self._public_names(state).items():
            if public in passed_on:
                own[name] = as_tensor(checked(name, passed_on.pop(public)), dtype_of(state[name]))
        # If the rate is not settable, the schedule further in says why.
        check_names(hparams.keys() - {"learning_rate"}, self.get_hparams(state))
        return with_inner({**state, **own}, self.optimizer.set_hparams(inner_of(state), passed_on))

    def loss_scale(self, state: State) -> Tensor | None:
        return self.optimizer.loss_scale(inner_of(state))

    def _public_names(self, state: State) -> dict[str, str]:
        """A name that the inner optimizer has too, as AdamW has `weight_decay`, gains `outer_`."""
        taken, names = self.optimizer.get_hparams(inner_of(state)), {}
        for name in self.own_hparams:
            public = name
            while public in taken:
                public = f"outer_{public}"
            names[public] = name
        return names


def inner_of(state: State) -> State:
    return {"learning_rate": state["learning_rate"], **state["optimizer"]}


def with_inner(state: State, inner: State) -> State:
    rest = {name: value for name, value in inner.items() if name != "learning_rate"}
    return {**state, "learning_rate": inner["learning_rate"], "optimizer": rest}
