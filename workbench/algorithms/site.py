"""Where client work happens: a process's programs, bound to data, on this machine's devices."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from workbench.algorithms import tasks
from workbench.algorithms.programs import Form, Programs
from workbench.algorithms.tasks import Broadcast, Seat, Task
from workbench.data.checks import check_whole
from workbench.data.federated import ClientId
from workbench.loops import blocks, choice
from workbench.loops.feeds import Feed, Member, rounded_up
from workbench.loops.variants import Reduce, Xla
from workbench.runtime import backend, devices, trees
from workbench.runtime.backend import engine
from workbench.runtime.trees import Tree

DEFAULT_BLOCK_WIDTH = 16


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


class Job(NamedTuple):
    """What all the blocks of one pass have in common."""

    task: Task
    loop: str
    broadcast: Broadcast


class Remote(Protocol):
    """Runs blocks elsewhere, each as `site.run_block` would, and gives them back in order."""

    def run(self, job: Job, cohort: list[Sequence[Member]]) -> Iterator[Done]: ...


@dataclasses.dataclass
class Site:
    programs: Programs
    feed: Feed
    devices: tuple[str, ...]
    block_width: int | None = None
    remote: Remote | None = None

    def __post_init__(self) -> None:
        if self.block_width is not None:
            check_whole("block_width", self.block_width, 1)
            if backend.NAME != "jax":
                raise ValueError("block_width vectorises clients, which needs KERAS_BACKEND=jax.")
        elif backend.NAME == "jax" and not self.devices[0].startswith("CPU"):
            self.block_width = DEFAULT_BLOCK_WIDTH
        sample = self.feed.sample()
        self.fit = sample and self.programs.fit(*sample)
        if self.fit:
            self.feed.check_with(self.fit.check)

    @property
    def choice(self) -> choice.Choice:
        """The loop that trains on this data."""
        asked, failure = self.programs.setup.loop, self.programs.xla_failure
        if not self.fit:
            return choice.Choice(asked, "no client has examples")
        chosen = choice.choose(asked, self.fit, self.feed.shapes, self.devices[0])
        if failure and chosen.name == "xla":
            return choice.Choice("while", f"XLA cannot compile the model: {failure}")
        return chosen

    def run(self, task: Task, broadcast: Broadcast, members: Sequence[Member]) -> Done:
        """The task on each member. Under `auto`, what XLA cannot compile runs without it."""
        loop, auto = self.choice.name, self.programs.setup.loop == "auto"
        if auto and loop == "xla" and task is tasks.evaluate and backend.NAME == "tensorflow":
            loop = "while"  # Large batches gain too little from XLA to repay compiling.
        try:
            return self._run(Job(task, loop, broadcast), members)
        except engine.CompileError as error:
            if not auto or loop != "xla":
                raise
            failure = engine.summary(error)
        done = self._run(Job(task, "while", broadcast), members)
        self.programs.xla_failure = failure
        return done

    def _run(self, job: Job, members: Sequence[Member]) -> Done:
        steps = self.feed.steps([member.id for member in members])
        if self.block_width:
            cohort = blocks.chunks(members, self.block_width)
        else:
            cohort = blocks.split(members, steps, trees.size(job.broadcast.parts.shared))

        def prepare(i: int) -> Callable[[], Done]:
            return self._prepared(job, cohort[i], self.devices[i % len(self.devices)])

        if self.remote:
            return self._joined(self.remote.run(job, cohort)).in_order_of(members)
        parts = blocks.in_lanes(prepare, len(cohort), self._lanes(job.loop))
        return self._joined(parts).in_order_of(members)

    def _lanes(self, loop: str) -> int:
        # A stateful op's draws would depend on which thread came first.
        if loop == "python" or not self.fit or self.fit.stateful_operations:
            return 1
        cores = min(devices.cores(), blocks.MOST_LANES) if self.devices[0].startswith("CPU") else 1
        return max(cores, len(self.devices))

    def _joined(self, parts: Iterator[Done], device: str | None = None) -> Done:
        """Adds the parts up as they arrive, in their order."""
        ids, summed, reports, kept, placement = [], None, [], [], {}  # type: ignore[var-annotated]
        device = device or self.devices[0]
        for part in parts:
            if not part.ids:
                continue
            more = engine.put(part.summed, device)
            summed = self.programs.add(summed, more) if ids and more is not None else more
            ids += part.ids
            reports += part.reports
            kept += engine.put(part.kept, device)
            for name, count in part.placement.items():
                placement[name] = placement.get(name, 0) + count
        return Done(ids, summed, reports, kept, placement)

    def run_block(self, job: Job, members: Sequence[Member], device: str) -> Done:
        return self._prepared(job, members, device)()

    def _prepared(self, job: Job, members: Sequence[Member], device: str) -> Callable[[], Done]:
        """Does a block's work on the host, and returns its compiled calls, still to be made."""
        table, spans = self.feed.load(members, device)
        if not (present := np.flatnonzero(spans.examples).tolist()):
            return lambda: Done([], None, [], [], {})
        assert self.fit
        loop = choice.make(job.loop, self.fit, self.feed.shapes, table.counts)
        capacity, vectorised = 1, False
        if isinstance(loop, Reduce):
            loop = Reduce(device)
        if isinstance(loop, Xla):
            table = rounded_up(table)
            if self.block_width:
                capacity, vectorised = self.block_width, True
            elif self._is_light(job.task, members[0]):
                capacity = blocks.CAPACITY
        function = self.programs.clients(Form(job.task, loop, capacity, vectorised))
        seats = Seat(
            np.stack([member.key for member in members]),
            np.array([member.position for member in members], "int32"),
            np.array([member.scale for member in members], "float32"),
            *(column.astype("int32") for column in spans),
        )

        def arguments(rows: Sequence[int]) -> tuple[Seat, list[Tree], Any]:
            filled = [*rows, *[rows[0]] * (capacity - len(rows))]  # Spare seats are not counted.
            own = Seat(*(engine.tensor(column[filled]) for column in seats))
            states = engine.put([members[row].state for row in filled], device)
            return own, states, engine.tensor(np.int32(len(rows)))

        with engine.on(device):
            shared = engine.put((trees.map(engine.tensor, table), job.broadcast), device)
            calls = [(rows, arguments(rows)) for rows in blocks.chunks(present, capacity)]

        def call(rows: Sequence[int], own: Tree) -> Done:
            output = function(*shared, *own)
            where = engine.device_of(trees.leaves(output)[0])
            report = trees.map(lambda x: np.asarray(x)[: len(rows)], output.report)
            ids = [members[row].id for row in rows]
            return Done(ids, output.summed, [report], output.kept[: len(rows)], {where: len(rows)})

        def run() -> Done:
            with engine.on(device):
                return self._joined(itertools.starmap(call, calls), device)

        return run

    def _is_light(self, task: Task, member: Member) -> bool:
        """Whether clients bring and keep nothing large, so that one call can take many."""
        streams = all(a.streams for a in self.programs.setup.aggregators.values())
        light = task is tasks.evaluate or (streams and task in (tasks.prepare, tasks.update))
        return light and not trees.leaves(member.state)
