"""`wb.first_divergence`: where two runs part, and why."""

import dataclasses
import functools
import html
import itertools
import math
import numbers
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from workbench.algorithms.state import ServerState
from workbench.data.federated import ClientId
from workbench.experiments.forensics import causes, contrast
from workbench.experiments.forensics.gaps import Gap, gap, rounding
from workbench.experiments.forensics.names import named_weights
from workbench.experiments.forensics.pair import Finding
from workbench.experiments.forensics.rerun import ReplayError, Rerun, Retake
from workbench.experiments.records import digest
from workbench.experiments.run import Run
from workbench.runtime import trees

States = tuple[ServerState, ServerState]
_CAUSES = {
    "initial weights": "The cause is the initial weights",
    "random draw": "The cause is a random draw",
    "hyperparameter": "The cause is a hyperparameter",
    "attack": "The cause is an attack",
    "rounding": "The cause is rounding alone",
    "unexplained": "The cause is unexplained",
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Divergence:
    """Where two runs part. It reads as a sentence.

    Attributes:
        round: The first after which the weights differ by more than `tolerance`; 0 is the start.
        client: The first client that differs, or None if the server is the first.
        step: That client's first step that differs, from 1, or None.
        tensor: The first weight that differs, by position and path, or None if it is not known.
        gap: The largest absolute difference: in the client's weights after `step` if there is
            one, and else in the server's after `round`.
        cause: "initial weights", "cohort", "batch", "random draw", "hyperparameter",
            "aggregation", "rounding", "model", "algorithm", "attack", "length" or "unexplained";
            or, where no replay could tell, "not reproducible" or "not replayable".
        detail: The evidence for the cause.
        origin: The round of `client` and `step`. It is before `round` if the gap took time to pass
            the tolerance, or lay hidden in a state such as the server's momentum.
    """

    round: int
    client: ClientId | None
    step: int | None
    tensor: str | None
    gap: float
    cause: str
    detail: str
    origin: int
    tolerance: float
    _runs: tuple[Run, Run]
    _failure: ReplayError | None = None

    @functools.cached_property
    def gaps(self) -> pd.Series:
        """The largest absolute difference in the server's weights, by round from 0.

        Both runs are replayed in full for it. Where they cannot be, it is `sampled_gaps`;
        `gaps.attrs["exact"]` says which.
        """
        if self._failure or not _same_shapes(*self._runs):
            return self.sampled_gaps
        try:
            sizes = [gap(a.weights, b.weights).size for a, b in _in_step(*_reruns(*self._runs))]
        except ReplayError:
            return self.sampled_gaps
        return _series(sizes, exact=True)

    @property
    def sampled_gaps(self) -> pd.Series:
        """The same among the few dozen weights that runs record: a lower bound, at no cost."""
        return _series([found.size for found in _sampled(*self._runs)], exact=False)

    def plot(self, exact: bool = True) -> Any:
        """`gaps` by round, or without `exact` the `sampled_gaps`, which need no replay."""
        from workbench.views.divergence import plot_divergence

        return plot_divergence(self, self.gaps if exact else self.sampled_gaps)

    def __repr__(self) -> str:
        if self.cause == "length":
            return f"The runs agree up to round {self.round - 1}, but {self.detail}."
        when = f"in round {self.round}" if self.round else "at the start"
        text = f"The runs first differ {when}"
        if self.tolerance:
            text = f"The runs first differ by more than {self.tolerance:g} {when}"
        if self.origin != self.round:
            text += ". That goes back to " + (
                f"round {self.origin}" if self.origin else "the start"
            )
        if self.client is not None:
            text += f", at client {self.client!r}" + (f", step {self.step}" if self.step else "")
        if self.tensor:
            text += f", in {self.tensor}; the largest gap is {self.gap:.2g}"
        elif self.gap > 0:
            text += f"; the largest gap is at least {self.gap:.2g}"
        sentences = [f"{text}."]
        if not self._failure or self._failure.cause != self.cause:
            cause = _CAUSES.get(self.cause, f"The cause is the {self.cause}")
            sentences.append(f"{cause}: {self.detail}.")
        return " ".join([*sentences, *([str(self._failure)] if self._failure else [])])

    def _repr_html_(self) -> str:
        return f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(repr(self))}</p>'


def first_divergence(run_a: Run, run_b: Run, tolerance: float = 0.0) -> Divergence | None:
    """Where the weights of two runs first differ by more than `tolerance`, or else None.

    The round comes from the digests that runs keep. The client, the step and the cause come from
    replaying both runs up to there, which takes about as long as those rounds did.
    """
    for name, run in (("run_a", run_a), ("run_b", run_b)):
        if not isinstance(run, Run):
            raise TypeError(
                f"{name} must be a Run from wb.train or wb.load_run, not a {type(run).__name__}."
            )
    is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
    if not is_number or not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number of 0 or more, not {tolerance!r}.")
    return _Search(run_a, run_b, float(tolerance)).result()


class _Search:
    def __init__(self, a: Run, b: Run, tolerance: float) -> None:
        self.runs, self.tolerance, self.rounds = (a, b), tolerance, min(a.rounds, b.rounds)
        digests = zip(*([r.start[0], *(x.digest for x in r.records)] for r in (a, b)), strict=False)
        self.apart = [number for number, (ours, theirs) in enumerate(digests) if ours != theirs]

    def result(self) -> Divergence | None:
        if not _same_shapes(*self.runs):
            shapes = "the weights have the shapes {} in run_a and {} in run_b"
            return self._at(0, Finding("model", shapes.format(*map(_shapes, self.runs))))
        try:
            found = self._by_replay() if self.apart else None
        except ReplayError as failure:
            found = self._from_records(failure)
        lengths = [run.rounds for run in self.runs]
        if found is None and lengths[0] != lengths[1]:
            detail = "run_a has {} rounds and run_b has {}".format(*lengths)
            return self._at(self.rounds + 1, Finding("length", detail))
        return found

    def _by_replay(self) -> Divergence | None:
        reruns, before, hidden = _reruns(*self.runs), None, None
        for after in _in_step(*reruns):
            number, found = after[0].round, gap(after[0].weights, after[1].weights, self.tolerance)
            if found.size > self.tolerance or (not self.tolerance and number == self.apart[0]):
                break
            if before and not hidden and _differ_beside_weights(*after):
                hidden = before
            before = after
        else:
            return None
        if before is None:
            return self._at(0, self._at_start(), found)
        if number > self.apart[0]:
            origin, finding = self._origin(reruns, number)
            return self._at(number, finding, found, origin)
        small = _is_small(reruns[0], before[0], *after)
        finding = causes.diagnose(*_retakes(reruns, before), small)
        if finding.cause == "unexplained" and hidden:
            earlier = causes.diagnose(*_retakes(reruns, hidden), is_small=False)
            if earlier.cause != "unexplained":
                return self._at(number, earlier, found, hidden[0].round + 1)
        return self._at(number, finding, found)

    def _origin(self, reruns: tuple[Rerun, Rerun], last: int) -> tuple[int, Finding]:
        """Of the rounds up to `last`, the one that adds most to the gap for a reason of its own.

        Each is run for run_b from the state of run_a, so that what it inherited does not count.
        Stateful ops rule that out, so with them it is the first round that differs at all.
        """
        best, most = None, 0.0
        stateful = any(rerun.stateful_operations for rerun in reruns)
        for before, (a, b) in itertools.pairwise(itertools.islice(_in_step(*reruns), last + 1)):
            if best is None and not self.apart[0]:
                best, most = (0, self._at_start()), gap(before[0].weights, before[1].weights).size
            if a.round < self.apart[0] or (best and stateful):
                continue
            ours, theirs = _aligned(*_retakes(reruns, before))
            b = b if stateful else reruns[1].session.round(theirs.state).run().state
            size, small = gap(a.weights, b.weights).size, _is_small(reruns[0], before[0], a, b)
            if best is None or (size > most and not small):
                finding = causes.diagnose(ours, theirs, small)
                if finding.cause != "rounding":
                    best, most = (a.round, finding), size
                best = best or (a.round, finding)
        assert best
        return best

    def _from_records(self, failure: ReplayError) -> Divergence | None:
        """What the digests, the sampled weights and the clients' table show without a replay."""
        gaps = _sampled(*self.runs)
        a, b = self.runs
        if a.rounds == b.rounds:
            gaps[-1] = gap(a.state.weights, b.state.weights, self.tolerance)
        beyond = [n for n in self.apart if not self.tolerance or gaps[n].size > self.tolerance]
        if not beyond:
            warnings.warn(
                f"The runs agree within {self.tolerance:g} in the weights that they recorded, but "
                f"those are only a sample. {failure}",
                stacklevel=4,
            )
            return None
        number, finding = beyond[0], Finding(failure.cause, str(failure))
        if number:
            records = a.records[number - 1], b.records[number - 1]
            if number == self.apart[0]:
                finding = finding._replace(client=next(iter(causes.recorded_apart(*records)), None))
            finding = causes.in_cohorts(*records) or finding
        elif failure.cause == "not replayable" or a.state.seed != b.state.seed:
            finding = self._at_start()
        return dataclasses.replace(self._at(number, finding, gaps[number]), _failure=failure)

    def _at_start(self) -> Finding:
        seeds = [run.state.seed for run in self.runs]
        detail = "the seed is {} in run_a and {} in run_b".format(*seeds)
        if seeds[0] == seeds[1]:
            detail = "the seeds are the same, but the models start from other weights"
        return Finding("initial weights", detail)

    def _at(
        self, number: int, finding: Finding, found: Gap | None = None, origin: int | None = None
    ) -> Divergence:
        size, first = finding.gap or found or (math.nan, None)
        return Divergence(
            number,
            finding.client,
            finding.step,
            None if first is None else self._names()[first],
            size,
            finding.cause,
            finding.detail,
            number if origin is None else origin,
            self.tolerance,
            self.runs,
        )

    def _names(self) -> list[str]:
        if model := self.runs[0].pure_model or self.runs[1].pure_model:
            return trees.leaves(named_weights(model))
        weights = self.runs[0].state.weights._asdict()
        return [f"{field}[{i}]" for field, group in weights.items() for i in range(len(group))]


def _reruns(a: Run, b: Run) -> tuple[Rerun, Rerun]:
    return Rerun(a, "run_a"), Rerun(b, "run_b")


def _in_step(a: Rerun, b: Rerun) -> Iterator[States]:
    return zip(a.states(), b.states(), strict=False)


def _retakes(reruns: tuple[Rerun, Rerun], states: States) -> tuple[Retake, Retake]:
    return Retake(reruns[0], states[0]), Retake(reruns[1], states[1])


def _differ_beside_weights(a: ServerState, b: ServerState) -> bool:
    ours, theirs = ((s.algorithm, s.aggregators, s.distributor, s.clients) for s in (a, b))
    return digest(ours) != digest(theirs)


def _aligned(a: Retake, b: Retake) -> tuple[Retake, Retake]:
    """The round of `b` from the weights of `a`, and from all of its state if the settings agree."""
    state = b.state._replace(weights=a.state.weights)
    alike = trees.map(np.shape, a.state) == trees.map(np.shape, b.state)
    if alike and not contrast.on_clients(a, b) and not contrast.on_server(a, b):
        state = a.state._replace(seed=b.state.seed)
    return a, Retake(b.rerun, state)


def _is_small(rerun: Rerun, before: ServerState, a: ServerState, b: ServerState) -> bool:
    dtype = rerun.experiment.process.setup.model.keras.compute_dtype
    return gap(a.weights, b.weights).size <= rounding(before.weights, a.weights, dtype)


def _shapes(run: Run) -> list[tuple[int, ...]]:
    return [tuple(w.shape) for w in trees.leaves(run.state.weights)]


def _same_shapes(a: Run, b: Run) -> bool:
    return _shapes(a) == _shapes(b)


def _sampled(a: Run, b: Run) -> list[Gap]:
    probes = ([run.start[1], *(record.probes for record in run.records)] for run in (a, b))
    comparable = _same_shapes(a, b)
    return [
        Gap(gap(ours, theirs).size if comparable else math.nan, None)
        for ours, theirs in zip(*probes, strict=False)
    ]


def _series(sizes: list[float], exact: bool) -> pd.Series:
    name = "largest gap" if exact else "largest gap among sampled weights"
    series = pd.Series(sizes, pd.RangeIndex(len(sizes), name="round"), float, name)
    series.attrs["exact"] = exact
    return series
