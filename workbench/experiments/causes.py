"""Why one round, begun from the same weights, ends differently in two runs."""

import bisect
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import optree

from workbench.data.federated import ClientId, sorted_ids
from workbench.experiments import contrast
from workbench.experiments.contrast import Difference
from workbench.experiments.gaps import Gap, gap, rounding
from workbench.experiments.records import Record
from workbench.experiments.replay import Replay
from workbench.experiments.rerun import Retake
from workbench.runtime import trees
from workbench.runtime.trees import Tree

_LOSS_ROUNDING = 1e-4  # Relative. Other draws show in the loss even where the rate is tiny.


class Finding(NamedTuple):
    cause: str
    detail: str
    client: ClientId | None = None
    step: int | None = None
    gap: Gap | None = None  # In that client's weights after that step.


def in_cohorts(a: Record, b: Record) -> Finding | None:
    """The first client that takes another part in the round. This needs no replay."""
    parts = {"ok": "takes part", "non-finite": "takes part", "straggler": "straggles"}
    ours, theirs = (
        {c: parts[s] for c, s in zip(t["client"], t["status"], strict=True) if s in parts}
        for t in (a.clients, b.clients)
    )
    for client in sorted_ids({*ours, *theirs}):
        if ours.get(client) != theirs.get(client):
            one, other = (side.get(client, "is absent") for side in (ours, theirs))
            return Finding("cohort", f"it {one} in run_a and {other} in run_b", client)
    return None


def recorded_apart(a: Record, b: Record) -> list[ClientId]:
    """The clients of both cohorts whose recorded loss or update norm differs."""
    ours, theirs = (
        dict(zip(t["client"], zip(t["loss"], t["update_norm"], strict=True), strict=True))
        for t in (a.clients, b.clients)
    )
    return [c for c in ours if c in theirs and gap(ours[c], theirs[c]).size]


def diagnose(a: Retake, b: Retake, is_small: bool) -> Finding:
    """`is_small` says whether the round's new weights differ by no more than rounding would."""
    records = [side.rerun.run.records[side.state.round] for side in (a, b)]
    if found := in_cohorts(*records):
        return found
    clients = list(a.members)
    if a.rerun.stateful_operations or b.rerun.stateful_operations:  # Each costs a new trace.
        clients = [client for client in recorded_apart(*records) if client in a.members]
    if a.setup.algorithm.client_prepare:  # One client's data reaches all through the first pass.
        clients.sort(key=lambda client: _Pair(a, b, client).other_batch is None)
    slight = None
    for client in clients:
        found = _Pair(a, b, client).finding(explain_rounding=slight is None)
        if found and found.cause != "rounding":
            return found
        slight = slight or found
    return _on_server(a, b, is_small, slight)


def _on_server(a: Retake, b: Retake, is_small: bool, slight: Finding | None) -> Finding:
    settings = [*contrast.on_server(a, b), *contrast.on_clients(a, b)]
    if settings := [setting for setting in settings if setting.cause != "random draw"]:
        return Finding(*_first_of(settings))
    if not is_small and a.state.seed != b.state.seed:
        return Finding("random draw", "the clients agree, but the aggregator has another seed")
    if slight and (is_small or not _clients_stay_close(a, b)):
        return slight
    if is_small and (reasons := contrast.in_arithmetic(a, b)):
        return Finding("rounding", f"the clients agree, and {reasons[0]}")
    return Finding(
        "unexplained", "the clients and the settings agree, but the server's step does not"
    )


def _clients_stay_close(a: Retake, b: Retake) -> bool:
    """If so, a large gap was made by the server, and not by rounding that grew on a client."""
    return not any(_Pair(a, b, client).is_large(None) for client in a.members)


def _first_of(differences: list[Difference]) -> Difference:
    first, *others = differences
    return first._replace(detail="; also, ".join(d.detail for d in [first, *others[:3]]))


class _Pair:
    """One client in both runs."""

    def __init__(self, a: Retake, b: Retake, client: ClientId) -> None:
        self.retakes, self.client = (a, b), client
        self.a, self.b = Replay(a, client), Replay(b, client)
        self.steps = max(self.a.steps, self.b.steps)
        self.outputs = functools.cache(self._outputs)

    def _outputs(self, step: int | None) -> tuple[Tree, Tree]:
        return self.a._after(step or self.steps), self.b._after(step or self.steps)

    def gap(self, step: int | None) -> Gap:
        """In the weights after a step, or for a client that takes none in its update."""
        a, b = self.outputs(step)
        found = gap(a.weights, b.weights)
        if found.size or self.a._trains or self.a.update.keys() != self.b.update.keys():
            return found
        return gap(a.uploads["model"], b.uploads["model"])

    def is_large(self, step: int | None) -> bool:
        """Whether the gap after a step is more than rounding accounts for."""
        (a, b), dtype = self.outputs(step), self.retakes[0].setup.model.keras.compute_dtype
        if self.gap(step).size > rounding(self.a.weights(0), a.weights, dtype):
            return True
        losses = a.metrics["loss"], b.metrics["loss"]
        return dtype == "float32" and not np.isclose(*losses, _LOSS_ROUNDING, equal_nan=True)

    def first_step(self, differs: Callable[[int], object]) -> int:
        """By bisection, after a look at the usual answer."""
        if differs(1):
            return 1
        return bisect.bisect_left(range(self.steps), True, 1, key=lambda k: bool(differs(k)))

    def finding(self, explain_rounding: bool) -> Finding | None:
        if not self.gap(None).size:
            return self._in_upload()
        if self.a.hidden_draws or self.b.hidden_draws:
            self._check_alone()
        large = self.is_large(None)
        settings = contrast.on_clients(*self.retakes)
        settings = [s for s in settings if large or s.cause != "random draw"]
        inputs = [found for found in (self.other_batch, self.other_mask) if found]
        if not (large or settings or inputs or explain_rounding):
            return self._in_upload()
        step = self.first_step(lambda k: self.gap(k).size)
        if settings:
            shows = self.first_step(self.is_large) if large and self._rounds_differently else step
            inputs.insert(bool(self.other_batch), (shows, _first_of(settings)))
        if inputs:
            step, difference = min(inputs, key=lambda found: found[0])
        else:
            difference = self._same_inputs(step)
            if difference.cause == "rounding" and (found := self._in_upload()):
                return found
        known = self.a._trains or (inputs and not settings)
        return Finding(*difference, self.client, step if known else None, self.gap(step))

    def _check_alone(self) -> None:
        for side in (self.a, self.b):
            if side._retake.rerun.stateful_operations:
                side._check()

    @property
    def _rounds_differently(self) -> bool:
        return bool(contrast.in_arithmetic(*self.retakes))

    def _same_inputs(self, step: int) -> Difference:
        (a, b), reasons = self.retakes, contrast.in_arithmetic(*self.retakes)
        size = f"{self.gap(step).size:.2g}"
        if not self.is_large(step) and reasons:
            same = "the batches, the masks and the settings are the same"
            return Difference(
                "rounding", f"{same}, {reasons[0]}, and {size} is a matter of last bits"
            )
        if ops := a.rerun.stateful_operations or b.rerun.stateful_operations:
            why = f"the model draws from the stateful op {ops[0]}, whose counter no key reaches"
            return Difference("random draw", ", and ".join([why, *reasons[:1]]))
        if a.state.seed != b.state.seed:
            return Difference("random draw", "the batches are the same, but the seeds are not")
        if (ops := a.rerun.random_operations) and reasons:
            return Difference("random draw", f"{ops[0]} draws other numbers, as {reasons[0]}")
        return Difference(
            "unexplained",
            "the batches, the masks and the settings are the same, and rounding does not account "
            "for it. Look at what no setting shows, such as the code of a loss or a layer",
        )

    def _in_upload(self) -> Finding | None:
        """What makes a client that trained alike count differently."""
        scales = [side.members[self.client].scale for side in self.retakes]
        if scales[0] != scales[1]:
            detail = "it multiplies its update by {:g} in run_a and by {:g} in run_b"
            return Finding("attack", detail.format(*scales), self.client)
        a, b = self.outputs(None)
        weightings = {side.setup.client_weighting for side in self.retakes}
        if a.weight != b.weight and len(weightings) == 1:
            detail = f"it has {a.weight:g} examples in run_a and {b.weight:g} in run_b"
            return Finding("aggregation", detail, self.client)
        return None

    @functools.cached_property
    def other_batch(self) -> tuple[int, Difference] | None:
        for step, (a, b) in enumerate(zip(self.a.batches, self.b.batches, strict=False), 1):
            if detail := next(_batch_differences(a, b), None):
                return step, Difference("batch", detail)
        if self.a.steps != self.b.steps:
            detail = f"it takes {self.a.steps} batches in run_a and {self.b.steps} in run_b"
            return min(self.a.steps, self.b.steps) + 1, Difference("batch", detail)
        return None

    @property
    def other_mask(self) -> tuple[int, Difference] | None:
        if np.array_equal(self.a._key, self.b._key):  # One key gives one layer the same masks.
            return None
        for step, (a, b) in enumerate(zip(self.a.masks, self.b.masks, strict=False), 1):
            for name in (name for name in a if name in b and a[name].shape == b[name].shape):
                if count := np.count_nonzero(a[name] != b[name]):
                    detail = f"the mask of {name} differs in {count} of {a[name].size} places"
                    return step, Difference("random draw", detail)
        return None


def _batch_differences(a: tuple[Tree, ...], b: tuple[Tree, ...]) -> Iterator[str]:
    rows = [len(trees.leaves(batch)[0]) for batch in (a, b)]
    if rows[0] != rows[1]:
        yield f"the batch has {rows[0]} rows in run_a and {rows[1]} in run_b"
    if len(a) != len(b):  # No sample weights are weights of 1.
        ones = trees.map(np.ones_like, max(a, b, key=len)[2])
        a, b = (*a, ones)[:3], (*b, ones)[:3]
    for name, ours, theirs in zip(("features", "labels", "sample weights"), a, b, strict=False):
        if optree.tree_structure(ours) != optree.tree_structure(theirs):
            yield f"the {name} have another structure"
        for x, y in zip(trees.leaves(ours), trees.leaves(theirs), strict=False):
            if x.shape != y.shape:
                yield f"the {name} have the shape {x.shape} in run_a and {y.shape} in run_b"
            elif apart := np.count_nonzero(_unequal(x, y).reshape(len(x), -1).any(1)):
                yield f"the {name} differ in {apart} of {len(x)} rows"


def _unequal(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x != y) & ((x == x) | (y == y))  # NaN equals NaN.
