"""The host's side of a compiled call: seating clients in it, and collecting what comes out."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from workbench.algorithms.tasks import Output, Seat
from workbench.data.federated import ClientId
from workbench.loops import blocks
from workbench.loops.feeds import Member, Spans
from workbench.runtime import trees
from workbench.runtime.backend import engine
from workbench.runtime.trees import Tree


class Done(NamedTuple):
    """A task's outcome for some clients. Those without examples are not among the `ids`."""

    ids: list[ClientId]
    summed: Tree
    reports: list[Tree]  # NumPy arrays, which end to end have a row for each id.
    kept: list[Tree]
    placement: dict[str, int]  # How many clients ran on each device.

    @property
    def report(self) -> Tree:
        if len(self.reports) == 1:
            return self.reports[0]
        return trees.map(lambda *parts: np.concatenate(parts), *self.reports)

    def in_order_of(self, members: Sequence[Member]) -> "Done":
        """The clients as they were given, and not as they were dealt to blocks."""
        if not self.ids:
            return self
        place = {client: i for i, client in enumerate(self.ids)}
        rows = [place[member.id] for member in members if member.id in place]
        ids, kept = [self.ids[i] for i in rows], [self.kept[i] for i in rows]
        report = trees.map(lambda x: x[rows], self.report)
        return self._replace(ids=ids, reports=[report], kept=kept)


def joined(parts: Iterable[Done], add: Callable[[Tree, Tree], Tree], device: str) -> Done:
    """Adds the parts up as they arrive, in their order."""
    ids, summed, reports, kept, placement = [], None, [], [], {}  # type: ignore[var-annotated]
    for part in parts:
        if not part.ids:
            continue
        more = engine.put(part.summed, device)
        summed = add(summed, more) if ids and more is not None else more
        ids += part.ids
        reports += part.reports
        kept += engine.put(part.kept, device)
        for name, count in part.placement.items():
            placement[name] = placement.get(name, 0) + count
    return Done(ids, summed, reports, kept, placement)


class Seating:
    """Hands the members of one table out to calls of `function(seats, states, bounds)`."""

    def __init__(
        self,
        function: Callable[..., Output],
        capacity: int,
        members: Sequence[Member],
        spans: Spans,
        has_state: bool,
        device: str,
    ) -> None:
        self._function, self._capacity, self._device = function, capacity, device
        self._members, self._waiting = members, enumerate(spans.examples.tolist())
        self._has_state = has_state
        self._seats = Seat(
            np.array([member.key for member in members]),
            np.array([member.position for member in members], "int32"),
            np.array([member.scale for member in members], "float32"),
            *(column.astype("int32") for column in spans),
        )

    def next(self, lengths: Sequence[int]) -> list[list[Callable[[], Done]]]:
        """For each of the next one or two blocks, its calls. Two that fit in one call share it."""
        rows = [[row for row, size in itertools.islice(self._waiting, n) if size] for n in lengths]
        if 0 < sum(map(len, rows)) <= self._capacity:
            return [[self._call(*rows)]]
        return [[*map(self._call, blocks.chunks(block, self._capacity))] for block in rows]

    def _call(self, first: Sequence[int], second: Sequence[int] = ()) -> Callable[[], Done]:
        rows = [*first, *second]
        filled = np.array(rows + rows[:1] * (self._capacity - len(rows)))
        states = [self._members[row].state for row in (filled if self._has_state else filled[:1])]
        arguments = (
            Seat(*(engine.tensor(column[filled]) for column in self._seats)),
            engine.put(states, self._device),
            engine.tensor(np.array([0, len(first), len(rows)], "int32")),
        )
        return lambda: _outcome([self._members[row].id for row in rows], self._function(*arguments))


def _outcome(ids: list[ClientId], output: Output) -> Done:
    """One compiled call's output, without its spare seats."""
    where = engine.device_of(trees.leaves(output)[0])
    report = trees.map(lambda x: np.asarray(x)[: len(ids)], output.report)
    kept = list(itertools.islice(itertools.cycle(output.kept), len(ids)))
    return Done(ids, output.summed, [report], kept, {where: len(ids)})
