"""The state of the user's functions that run between rounds, which no checkpoint can hold.

A sampler may count its calls, or be fed by a callback. All that is kept of that is a digest, by
which a resume tells whether the function goes on from where it was.
"""

from collections.abc import Iterable

from workbench.experiments.experiment import Experiment
from workbench.runtime.descriptions import is_own, state_of


class FunctionStates:
    """Attributes:
    start: The digest of each function, by the name of its option, as this call began.
    """

    def __init__(self, experiment: Experiment) -> None:
        given = {
            "sampler": experiment.sampler,
            "epochs": experiment.batching.epochs,
            "local_steps": experiment.batching.local_steps,
            "client_learning_rate_fn": experiment.process.setup.client_learning_rate_fn,
        }
        self._functions = {n: f for n, f in given.items() if callable(f) and not is_own(f)}
        self.start = {name: state_of(function) for name, function in self._functions.items()}

    def changed(self, earlier: Iterable[str] = ()) -> dict[str, str]:
        """The present digests of those that have changed since `start`, or did so `earlier`."""
        now = {name: state_of(function) for name, function in self._functions.items()}
        return {
            name: new for name, new in now.items() if new != self.start[name] or name in earlier
        }
