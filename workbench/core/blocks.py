"""A cohort in *blocks*: the groups of clients that a thread, a device or a worker takes.

Floating-point sums depend on their order. So clients are added in the order of their ids within a
block, then each pair of blocks, and then the pairs in order. The blocks depend on the clients'
steps and the model's size, never on the hardware, so the sum has the same bits wherever it is made.
"""

import collections
import heapq
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np

from workbench import arithmetic
from workbench.aggregators import Message
from workbench.backend import Tree, engine, trees
from workbench.backend.protocol import Function
from workbench.core.tasks import TaskOutput
from workbench.data import ClientId
from workbench.loops.sources import Participant

Item = TypeVar("Item")

CAPACITY = 64
"""The most clients in a block."""
ON_DEMAND_CAPACITY = 8
"""The same where a block's data is loaded for it, which then bounds the memory."""
MOST_BLOCKS = 16
"""How many blocks a cohort has at most, unless they would overflow. More threads would be idle."""

_BLOCK_COST = 15_000_000  # Steps times parameters that make a call's overhead small.
_LARGEST_STACK = 2**21  # Elements, of the states in one call.


class BlockResult(NamedTuple):
    """A task's output for some clients. Those without examples are not among the `ids`."""

    ids: list[ClientId]
    summed: Tree
    reports: list[Tree]  # NumPy arrays, which end to end have a row for each id.
    kept: list[Tree]  # An item for each id.
    placement: collections.Counter[str]  # How many clients ran on each device.
    positions: list[int]  # The participants'. Under asynchrony an id may come twice.

    @classmethod
    def of(cls, some: Sequence[Participant], output: TaskOutput, capacity: int) -> "BlockResult":
        """One compiled call's output, without its spare rows."""
        ids = [participant.id for participant in some]
        placement = collections.Counter({engine.device_of(trees.leaves(output)[0]): len(ids)})
        report = trees.map(lambda x: np.asarray(x)[: len(ids)], output.report)
        leaves, structure = trees.flatten(output.kept)
        kept = [output.kept] * len(ids)
        if leaves and capacity > 1:
            rows = zip(*(engine.unstacked(leaf, len(ids)) for leaf in leaves), strict=True)
            kept = [*map(structure.unflatten, rows)]
        return cls(ids, output.summed, [report], kept, placement, [p.position for p in some])

    @property
    def report(self) -> Tree:
        """The one report of a result that is `in_order_of` its participants."""
        (report,) = self.reports
        return report

    @property
    def totals(self) -> dict[str, Message]:
        """The clients' messages taken together, for each slot's aggregator to decode."""
        summed, stacked = self.summed["messages"], self.stacked("messages")
        return {slot: Message(total, stacked[slot]) for slot, total in summed.items()}

    def stacked(self, name: str) -> Tree:
        """Something that each client has kept, along a first axis."""
        each = [kept[name] for kept in self.kept]
        return trees.map(lambda *x: engine.stacked(x), *each) if trees.leaves(each[0]) else each[0]

    def in_order_of(self, participants: Sequence[Participant]) -> "BlockResult":
        """The clients as they were given, and not as they were dealt to blocks."""
        if not self.ids:
            return self
        place = {position: i for i, position in enumerate(self.positions)}
        rows = [place[p.position] for p in participants if p.position in place]
        ids, kept = [self.ids[i] for i in rows], [self.kept[i] for i in rows]
        positions = [self.positions[i] for i in rows]
        report = trees.map(lambda *each: np.concatenate(each)[rows], *self.reports)
        return self._replace(ids=ids, reports=[report], kept=kept, positions=positions)


def joined(results: Iterable[BlockResult], add: Function, device: str) -> BlockResult:
    """Adds results up as they arrive, in their order."""
    total = BlockResult([], None, [], [], collections.Counter(), [])
    for result in results:
        total = included(total, result, add, device)
    return total


def by_id(ids: Sequence[ClientId], report: Tree) -> dict[ClientId, Tree]:
    """Each client's row of a report."""
    return {client: trees.map(itemgetter(i), report) for i, client in enumerate(ids)}


def included(total: BlockResult, result: BlockResult, add: Function, device: str) -> BlockResult:
    """The total with one more result. Its lists grow in place."""
    if not result.ids:
        return total
    total.ids.extend(result.ids)
    total.positions.extend(result.positions)
    total.reports.extend(result.reports)
    total.kept.extend(engine.put(result.kept, device))
    total.placement.update(result.placement)
    more = engine.put(result.summed, device)
    return total._replace(summed=more if total.summed is None else add(total.summed, more))


class OrderedSum:
    """Adds up the results of futures: each pair of blocks, and then the pairs in order.

    A call may take one block or both of a pair, and the sum has the same bits either way. Once
    `window` futures are pending it waits for the oldest, so only a few sums are held at a time.
    """

    def __init__(self, join: Function, blocks_in_a_future: int, window: int) -> None:
        self._join, self._in_a_pair, self._window = join, 2 // blocks_in_a_future, window
        self._pending, self._total = collections.deque[Future[BlockResult]](), join([])

    def include(self, future: Future[BlockResult]) -> None:
        self._pending.append(future)
        if len(self._pending) >= self._window:
            self._add_pair()

    def result(self) -> BlockResult:
        while self._pending:
            self._add_pair()
        return self._total

    def close(self) -> None:
        """Cancels what an error has left undone."""
        for future in self._pending:
            future.cancel()

    def _add_pair(self) -> None:
        pair = (self._pending.popleft().result() for _ in range(self._in_a_pair) if self._pending)
        self._total = self._join([self._total, self._join(pair)])


def capacity(states: Sequence[Tree], kept: int = 0) -> int:
    """How many clients with these states a call can take, if each returns `kept` more numbers.

    It takes a state for each of them, in a stack, so the states must be alike and not too large.
    One at a time, clients with a local layer take 1.5 times as long.
    """
    flat = [*map(trees.flatten, {id(state): state for state in states}.values())]
    if not kept and not any(leaves for leaves, _ in flat):
        return CAPACITY
    kinds = {
        (structure, tuple((tuple(x.shape), x.dtype) for x in map(engine.tensor, leaves)))
        for leaves, structure in flat
    }
    if len(kinds) > 1 or arithmetic.VERSION == 1:
        return 1
    size = kept + sum(math.prod(shape) for shape, _ in kinds.pop()[1])
    return next((n for n in (16, 8, 4) if n * size <= _LARGEST_STACK), 1)


def split(clients: Sequence[Item], steps: np.ndarray | None, size: int) -> list[Sequence[Item]]:
    """Blocks, and pairs of blocks, of about equal steps, for a model of `size` weights.

    The steps of clients that are loaded on demand are not known beforehand, and are None.
    """
    if steps is None:
        return chunks(clients, min(ON_DEMAND_CAPACITY, -(-len(clients) // 4)))
    count = next((n for n in (4, 8) if steps.sum() * size <= n * _BLOCK_COST), MOST_BLOCKS)
    costs, longest_first = steps.tolist(), np.argsort(-steps, kind="stable").tolist()
    halves = (h for two in _dealt(longest_first, costs, count // 2) for h in _dealt(two, costs, 2))
    blocks = ([clients[i] for i in sorted(half)] for half in halves)
    return [piece for block in blocks for piece in chunks(block, CAPACITY)]


def _dealt(items: list[int], costs: list[int], count: int) -> list[list[int]]:
    """Each item to the hand with the least cost so far. The fullest hand comes first."""
    hands: list[tuple[int, int, list[int]]] = [(0, hand, []) for hand in range(count)]
    for item in items:
        load, hand, taken = hands[0]
        taken.append(item)
        heapq.heapreplace(hands, (load + costs[item], hand, taken))
    return [taken for *_, taken in sorted(hands, reverse=True)]


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[i : i + size] for i in range(0, len(items), size)]
