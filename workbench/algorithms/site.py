"""Where client work happens: a process's programs, bound to data, on this machine's devices."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from workbench.algorithms import tasks
from workbench.algorithms.programs import Form, Programs
from workbench.algorithms.tasks import Broadcast, Output, Seat, Task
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

        if self.remote:
            return self._joined(self.remote.run(job, cohort)).in_order_of(members)
        together = blocks.LOADED_TOGETHER if self.feed.resident and len(self.devices) == 1 else 1
        groups = zip(blocks.chunks(cohort, together), itertools.cycle(self.devices))
        calls = (call for group, device in groups for call in self._prepared(job, group, device))
        return self._joined(blocks.in_lanes(calls, self._lanes(job.loop))).in_order_of(members)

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
        return self._prepared(job, [members], device)[0]()

    def _prepared(
        self, job: Job, group: Sequence[Sequence[Member]], device: str
    ) -> Sequence[Callable[[], Done]]:
        """Does the host's work for some blocks, and returns for each what is left: its calls."""
        members = [member for block in group for member in block]
        table, spans = self.feed.load(members, device)
        if not spans.examples.any():
            return [lambda: Done([], None, [], [], {})]
        has_state = bool(trees.leaves(members[0].state))
        form = self._form(job, table.counts, has_state, device)
        function = self.programs.clients(form)
        seats = Seat(
            np.array([member.key for member in members]),
            np.array([member.position for member in members], "int32"),
            np.array([member.scale for member in members], "float32"),
            *(column.astype("int32") for column in spans),
        )

        def prepare(rows: Sequence[int]) -> Callable[[], Done]:
            filled = np.array([*rows, *[rows[0]] * (form.capacity - len(rows))])
            own = Seat(*(engine.tensor(column[filled]) for column in seats))
            states = [members[row].state for row in (filled if has_state else filled[:1])]
            count = engine.tensor(np.int32(len(rows)))  # Spare seats are not counted.
            arguments = *shared, own, engine.put(states, device), count
            return lambda: _outcome([members[row].id for row in rows], function(*arguments))

        def run(calls: list[Callable[[], Done]]) -> Done:
            with engine.on(device):
                return self._joined((call() for call in calls), device)

        with engine.on(device):
            table = rounded_up(table) if isinstance(form.loop, Xla) else table
            shared = engine.put(trees.map(engine.tensor, (table, job.broadcast)), device)
            sizes, prepared = spans.examples.tolist(), []
            for first, end in itertools.pairwise([0, *itertools.accumulate(map(len, group))]):
                rows = [row for row in range(first, end) if sizes[row]]
                calls = [prepare(some) for some in blocks.chunks(rows, form.capacity)]
                prepared.append(functools.partial(run, calls))
        return prepared

    def _form(self, job: Job, counts: np.ndarray, has_state: bool, device: str) -> Form:
        """How to compile the job for batches of these sizes."""
        assert self.fit
        loop = choice.make(job.loop, self.fit, self.feed.shapes, counts)
        if isinstance(loop, Reduce):
            loop = Reduce(device)
        if isinstance(loop, Xla) and self.block_width:
            return Form(job.task, loop, self.block_width, vectorised=True)
        many = isinstance(loop, Xla) and self._is_light(job.task) and not has_state
        return Form(job.task, loop, blocks.CAPACITY if many else 1, vectorised=False)

    def _is_light(self, task: Task) -> bool:
        """Whether the task leaves nothing large for each client, so that one call can take many."""
        streams = all(a.streams for a in self.programs.setup.aggregators.values())
        return task is tasks.evaluate or (streams and task in (tasks.prepare, tasks.update))


def _outcome(ids: list[ClientId], output: Output) -> Done:
    """One compiled call's output, without its spare seats."""
    where = engine.device_of(trees.leaves(output)[0])
    report = trees.map(lambda x: np.asarray(x)[: len(ids)], output.report)
    kept = list(itertools.islice(itertools.cycle(output.kept), len(ids)))
    return Done(ids, output.summed, [report], kept, {where: len(ids)})
