"""What a model computed when it first met data, kept so that a later edit is noticed."""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from workbench.runtime import computation, trees
from workbench.runtime.computation import MODES, Computation
from workbench.runtime.descriptions import describe, is_users
from workbench.runtime.layers import layers_of
from workbench.runtime.trees import Tree


class Identity:
    """The computation of one Keras model, for each spec of batch that it was asked about.

    The model can change while it is held: its layers may read a global whenever they are called.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._known: dict[Any, Computation] = {}
        self._reads: Any = None

    @property
    def computations(self) -> list[Computation]:
        return list(self._known.values())

    def of(self, spec: Tree) -> Computation:
        leaves, structure = trees.flatten(spec)
        if (key := (structure, *leaves)) not in self._known:
            self._known[key] = computation.of(self._model, spec)
            self._reads = self._reads or _reads(self._model)
        return self._known[key]

    def differences(self, model: keras.Model, modes: Sequence[str] = MODES) -> list[str]:
        """What a model does differently, in words."""
        for known in self.computations:
            if found := computation.differences(
                known, computation.of(model, known["batch"]), modes
            ):
                return found
        return []

    def changes(self, modes: Sequence[str] = MODES, *, quickly: bool = False) -> list[str]:
        """What the model itself does differently by now.

        Tracing takes as long as a few small rounds. `quickly` skips it unless an attribute, the
        user's code or a value that it reads is seen to have changed.
        """
        reads = _reads(self._model)
        if reads == self._reads and (quickly or not _own_code(self._model)):
            return []
        found = self.differences(self._model, modes)
        if not found and modes == MODES:
            self._reads = _reads(self._model)
        return found


def _pieces(model: keras.Model) -> list[Any]:
    """The layers, losses and metrics, and whatever callables they hold."""
    compiled = model._compile_config.config
    roots = [*layers_of(model), *(w.constraint for w in model.weights)]
    roots += [w.regularizer for w in model.weights]
    roots += keras.tree.flatten([compiled[n] for n in ("loss", "metrics", "weighted_metrics")])
    held = [thing for root in roots for thing in getattr(root, "__dict__", {}).values()]
    return list({id(thing): thing for thing in (*roots, *held) if callable(thing)}.values())


def _own_code(model: keras.Model) -> list[Any]:
    """The user's classes and functions among them."""

    def code(thing: Any) -> Any:
        while isinstance(thing, functools.partial):
            thing = thing.func
        thing = getattr(thing, "__func__", getattr(thing, "__wrapped__", thing))
        return thing if hasattr(thing, "__code__") else type(thing)

    return list(filter(is_users, dict.fromkeys(map(code, _pieces(model)))))


def _reads(model: keras.Model) -> str:
    plain = [
        (name, value)
        for piece in _pieces(model)
        for name, value in getattr(piece, "__dict__", {}).items()
        if isinstance(value, int | float | str)
    ]
    return ascii((plain, describe(_own_code(model))))
