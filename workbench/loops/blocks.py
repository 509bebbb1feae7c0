"""A cohort in blocks: the unit that a thread, a device or a worker takes.

Clients are added in the order of their ids within a block, and blocks in their own order. The
blocks depend on the cohort and the model alone, so the sum has one shape wherever it is computed.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")

CAPACITY = 64
"""The most clients in a block."""
ON_DEMAND_CAPACITY = 8
"""The same where a block's data is loaded for it, which then bounds the memory."""
MOST_LANES = 16
_BLOCK_WORK = 2_500_000  # Steps times parameters that make a call's overhead small.


def split(
    members: Sequence[Item], steps: np.ndarray | None, parameters: int
) -> list[Sequence[Item]]:
    """Consecutive blocks of about equal work."""
    capacity = CAPACITY
    if steps is None:
        steps, wanted, capacity = np.ones(len(members), int), 4, ON_DEMAND_CAPACITY
    else:
        wanted = next(
            (n for n in (4, 8) if steps.sum() * parameters <= n * _BLOCK_WORK), MOST_LANES
        )
    middles = np.cumsum(steps) - steps / 2
    block = (middles * wanted // max(steps.sum(), 1)).astype(int)
    edges = [0, *(np.flatnonzero(np.diff(block)) + 1).tolist(), len(members)]
    blocks = (members[a:b] for a, b in zip(edges, edges[1:], strict=False))
    return [piece for block in blocks for piece in chunks(block, capacity)]


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[i : i + size] for i in range(0, len(items), size)]


def in_order(submit: Callable[[int], Any], count: int, window: int) -> Iterator[Any]:
    """The results of the futures `submit(0)`, `submit(1)`, ..., at most `window` held at a time."""
    pending: collections.deque[Future[Any]] = collections.deque()
    try:
        for i in range(count):
            pending.append(submit(i))
            if len(pending) >= window:
                yield pending[0].result()
                pending.popleft()
        while pending:
            yield pending[0].result()
            pending.popleft()
    finally:
        for future in pending:
            future.cancel()


@functools.cache
def _pool(lanes: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(lanes, thread_name_prefix="workbench-lane")


def in_lanes(run: Callable[[int], Result], count: int, lanes: int) -> Iterator[Result]:
    """`run(0)`, `run(1)`, ... in order, computed in `lanes` threads."""
    if lanes == 1:
        return map(run, range(count))
    return in_order(lambda i: _pool(lanes).submit(run, i), count, window=3 * lanes)
