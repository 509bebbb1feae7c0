"""The executor, which runs a task on each client of a round: on threads, devices or workers.

It deals the clients into blocks. This thread lays out each block's batches and traces what is new,
since those are many small steps of Python. Other threads make the compiled calls, which release
the interpreter's lock. The results are added in a fixed order, whichever comes first.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import numpy as np

from workbench.backend import Tree, devices, engine, trees
from workbench.backend.protocol import Function
from workbench.checks import check_whole
from workbench.core import blocks, tasks
from workbench.core.asynchronous import Asynchronous
from workbench.core.blocks import BlockResult
from workbench.core.compile_cache import CompileCache
from workbench.core.hooks import ShortTracebacks
from workbench.core.tasks import Broadcast, Task
from workbench.loops import choice
from workbench.loops.batches import BatchTable
from workbench.loops.choice import LoopChoice
from workbench.loops.sources import BatchSource, ClientArgs, Participant, rounded_up
from workbench.loops.variants import Padded, Xla

Block = Sequence[Participant]

_AS_BEFORE = "its earlier rounds used this loop. A new run would use XLA, which is faster"
# Where all rows stay on the device, so many blocks share one table of batches. Without that, a
# round on the digits takes 1.1 times as long.
_LOADED_TOGETHER = 8


class Workers(Protocol):
    """Other machines, each of which runs a block on an executor of its own."""

    def count(self) -> int:
        """How many blocks they can run at once, by now."""

    def submit(self, task: Task, loop: str, broadcast: Broadcast, dealt: list[Block]) -> Iterator:
        """As `Executor.submit`."""


@dataclasses.dataclass
class Executor:
    """A process's compiled code, bound to a source of batches and to some devices.

    Attributes:
        block_width: How many clients are vectorised together. None trains them in turn.
        workers: If set, they run the blocks.
        model_check: What the model does with the source's rows; None if there are none.
    """

    cache: CompileCache
    source: BatchSource
    devices: tuple[str, ...]
    block_width: int | None = None
    workers: Workers | None = None
    _off_xla: str | None = None  # Why. Not the process's, since other batches may compile.

    def __post_init__(self) -> None:
        if self.block_width is not None:
            check_whole("block_width", self.block_width, 1)
        self.block_width = engine.block_width(self.block_width, self.devices[0])
        sample = self.source.sample()
        self.model_check = sample and self.cache.model_check(*sample)
        if self.model_check:
            self.source.check_with(self.model_check.check)

    @property
    def loop(self) -> LoopChoice:
        """The loop that trains on this data, and why."""
        asked = self.cache.setup.loop
        if not self.model_check:
            return LoopChoice(asked, "no client has examples")
        chosen = choice.choose(asked, self.model_check, self.source.shapes, self.devices[0])
        if self._off_xla and (asked, chosen.name) == ("auto", "xla"):
            return LoopChoice("while", self._off_xla)
        if chosen.reason == choice.PADDED and tasks.update in self.cache.unpadded:
            return chosen._replace(reason="it can give the algorithm each batch at its true size")
        return chosen

    @property
    def stateful_operations(self) -> list[str]:
        """The model's random ops that no key reaches, whose draws depend on what ran before."""
        return self.model_check.stateful_operations if self.model_check else []

    def continue_after(self, earlier: LoopChoice) -> None:
        """Stays off XLA if a run's earlier rounds did, so that it keeps its last bits."""
        if earlier.name == "while" and not engine.ALWAYS_XLA:
            self._off_xla = (
                earlier.reason if earlier.reason.startswith(choice.NO_XLA) else _AS_BEFORE
            )

    def run(
        self, task: Task, broadcast: Broadcast, cohort: Sequence[Participant], loop: str = ""
    ) -> BlockResult:
        """The task on each participant. Under `auto`, what XLA cannot compile runs without it."""
        loop, auto = loop or self.loop.name, self.cache.setup.loop == "auto"
        alone = task is tasks.send and not self.cache.setup.streams  # A call for each client.
        if (alone or task is tasks.count_examples) and loop != "python":
            loop = "while"
        elif auto and loop == "xla" and task in (tasks.evaluate, tasks.classify, tasks.personalise):
            loop = "while"  # Scoring gains too little from XLA to repay compiling.
        elif self._off_xla and loop == "xla" and not auto:
            loop = choice.FIXED_XLA
        dealt = self._deal(cohort, trees.size(broadcast.weights.shared))
        capacity = self._capacity(task, loop, dealt)
        submit = self.workers.submit if self.workers else partial(self.submit, capacity=capacity)
        window = 4 * self.workers.count() if self.workers else 3 * self._threads(loop)
        total = blocks.OrderedSum(
            self._joined, self._blocks_in_a_call(loop, dealt, capacity), window
        )
        try:
            with ShortTracebacks(), contextlib.closing(total):
                for future in submit(task, loop, broadcast, dealt):
                    total.include(future)
                return total.result().in_order_of(cohort)
        except engine.COMPILE_ERRORS as error:
            if loop != "xla":
                raise
            why = choice.why_xla_failed(error)
        # XLA has failed. If the fault is the model's, this raises it without XLA's error on top.
        result = self.run(task, broadcast, cohort, "while" if auto else choice.FIXED_XLA)
        self._off_xla = why
        return result

    def submit(
        self,
        task: Task,
        loop: str,
        broadcast: Broadcast,
        dealt: list[Block],
        only: str = "",
        capacity: int = 0,
    ) -> Iterator[Future[BlockResult]]:
        """Starts the blocks as they are asked for, and yields a future for each, or each pair.

        A worker has threads of its own, and names the `only` device for this one to use.
        """
        threads = 1 if only else self._threads(loop)
        start = _pool(threads).submit if threads > 1 else _on_this_thread
        capacity = capacity or self._capacity(task, loop, dealt)
        together = self._blocks_in_a_call(loop, dealt, capacity)
        groups = blocks.chunks(dealt, _LOADED_TOGETHER if self._shares_tables else 1)
        for group, device in zip(groups, itertools.cycle([only] if only else self.devices)):
            loaded = [participant for block in group for participant in block]
            table, args = self.source.load(loaded, device)
            # Each block as positions in `loaded`, without the clients that have no examples.
            sizes = enumerate(args.num_examples.tolist())
            places = [[i for i, size in itertools.islice(sizes, len(b)) if size] for b in group]
            if any(places):
                bind = self._compiled(task, loop, table, broadcast, device)
            for some in blocks.chunks(places, together):
                with engine.on(device):
                    packed, arguments = _packed(loaded, args, some, capacity, device)
                    calls = None
                    with contextlib.suppress(Padded):
                        calls = [*itertools.starmap(bind, arguments)] if packed else []
                    if calls is None:
                        self.cache.unpadded.add(task)
                        bind = self._compiled(task, loop, table, broadcast, device)
                        calls = [*itertools.starmap(bind, arguments)]
                yield start(self._call, packed, calls, capacity, device)

    def _compiled(
        self, task: Task, name: str, table: BatchTable, broadcast: Broadcast, device: str
    ) -> Function:
        """Copies what these clients have in common to the device, and finds the code to run them.

        The result takes the last arguments of `tasks.run_clients`, and returns the call to be made.
        """
        assert self.model_check
        pad = task not in self.cache.unpadded
        loop = choice.make(name, self.model_check, self.source.shapes, table.counts, device, pad)
        table = rounded_up(table) if isinstance(loop, Xla) else table
        with engine.on(device):
            common = engine.put(trees.map(engine.tensor, (table, broadcast)), device)
        return partial(self.cache.clients(task, loop, bool(self.block_width)), *common)

    def _call(
        self, packed: list[Block], calls: list[Function], capacity: int, device: str
    ) -> BlockResult:
        """A thread's whole job, and where most of a round's time goes."""
        add = self.cache.add
        total = blocks.joined([], add, device)
        with engine.on(device):
            for some, call in zip(packed, calls, strict=True):
                total = blocks.included(total, BlockResult.of(some, call(), capacity), add, device)
        return total

    def _joined(self, results: Iterable[BlockResult]) -> BlockResult:
        return blocks.joined(results, self.cache.add, self.devices[0])

    def _deal(self, participants: Sequence[Participant], num_weights: int) -> list[Block]:
        if self.block_width:
            return blocks.chunks(participants, self.block_width)
        steps = self.source.steps([participant.id for participant in participants])
        return blocks.split(participants, steps, num_weights)

    def _threads(self, loop: str) -> int:
        """One for each core. On two cores, mlp takes 1.6 times as long with one."""
        # A stateful op's draws would depend on which thread came first.
        if loop == "python" or not self.model_check or self.stateful_operations:
            return 1
        cores = devices.cores() if self.devices[0].startswith("CPU") else 1
        return max(min(cores, blocks.MOST_BLOCKS), len(self.devices))

    def _capacity(self, task: Task, loop: str, dealt: list[Block]) -> int:
        """How many clients a call takes. With 1, the logreg benchmark takes 8 times as long."""
        if not choice.uses_xla(loop):
            return 1
        if self.block_width:
            return self.block_width
        setup = self.cache.setup
        sends = task in (tasks.prepare, tasks.update, tasks.send)
        trains = task is tasks.hold or (setup.streams and sends)
        scores = task in (tasks.evaluate, tasks.poll, tasks.count_examples)
        if not (trains or scores):  # The others keep a large result for each.
            return 1
        states = [participant.state for block in dealt for participant in block]
        single = task is tasks.hold or (trains and setup.algorithm.reads_uploads)
        most = blocks.capacity(states, trees.size(setup.model.variables.shared) * single)
        if isinstance(setup.algorithm, Asynchronous) and (few := setup.algorithm.buffer_size) <= 12:
            return min(most, 8 if few > 1 else 1)  # Each spare row would be a copy of the model.
        return most

    def _blocks_in_a_call(self, loop: str, dealt: list[Block], capacity: int) -> int:
        """2 if that leaves no thread idle. With 1, a round on digits takes 1.4 times as long."""
        even = len(dealt) % (2 * self._threads(loop)) == 0
        local = self._shares_tables and not (self.workers or self.block_width)
        return 2 if even and local and 1 < max(map(len, dealt), default=0) <= capacity else 1

    @property
    def _shares_tables(self) -> bool:
        return self.source.resident and len(self.devices) == 1


def _packed(
    loaded: Block, args: ClientArgs, places: Sequence[list[int]], capacity: int, device: str
) -> tuple[list[Block], list[Tree]]:
    """The calls for one block or two: who is in each, and its last arguments for `run_clients`.

    Two blocks that fit share a call. With 3 and 2 clients, its `bounds` are [0, 3, 5].
    """
    calls = [(some, len(some)) for block in places for some in blocks.chunks(block, capacity)]
    if len(places) == 2 and all(places) and len(both := places[0] + places[1]) <= capacity:
        calls = [(both, len(places[0]))]
    arguments = []
    for used, border in calls:
        filled = np.array([*used, *[used[0]] * (capacity - len(used))])
        first = loaded[used[0]].state
        if capacity > 1 and trees.leaves(first):
            each = engine.put([loaded[i].state for i in filled], device)
            states = trees.map(lambda *rows: engine.stacked(rows), *each)
        else:
            states = engine.put(first, device)
        bounds = np.array([0, border, len(used)], "int32")
        rows = ClientArgs(*(None if column is None else column[filled] for column in args))
        arguments.append((rows, states, bounds))
    return [[loaded[i] for i in used] for used, _ in calls], arguments


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="workbench")


def _on_this_thread(function: Callable[..., BlockResult], *args: Any) -> Future[BlockResult]:
    """As a pool's `submit`, but at once, and where a debugger can follow."""
    future = Future[BlockResult]()
    future.set_result(function(*args))
    return future
