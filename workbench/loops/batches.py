"""Batches as index arithmetic on resident arrays, so that no example is copied on the host."""

from typing import NamedTuple

from keras import ops

from workbench.runtime import rows, trees
from workbench.runtime.backend import engine
from workbench.runtime.model import Batch
from workbench.runtime.trees import Tensor, Tree


class Table(NamedTuple):
    """The batches of a block of clients. Batch i is `rows[order[offsets[i]:][:counts[i]]]`."""

    rows: Batch
    order: Tensor
    offsets: Tensor
    counts: Tensor
    extents: Tree = None  # Each batch's shape after the first axis, if those differ.


class Batches(NamedTuple):
    """One client's batches: `steps` of the table's, from `first` on."""

    table: Table
    first: Tensor
    steps: Tensor

    def count(self, step: Tensor) -> Tensor:
        return engine.take(self.table.counts, self.first + step)

    def merged(self, step: Tensor, number: int, width: int) -> Batch:
        """Up to `number` batches of one pass from `step` on, as one that is padded to `width`."""
        last = ops.minimum(step + number, self.steps) - 1
        start, end = (engine.take(self.table.offsets, self.first + i) for i in (step, last))
        count = end - start + self.count(last)
        positions = ops.minimum(ops.arange(width, dtype="int32"), count - 1)
        return self._rows(start + positions)._replace(count=count)

    def _rows(self, places: Tensor) -> Batch:
        indices = engine.take(self.table.order, places)
        return trees.map(lambda array: rows.gathered(array, indices), self.table.rows)

    def fetch(self, step: Tensor, width: int | None = None, pad: bool = False) -> Batch:
        """A step's batch. `width` fixes its length; with `pad` the last row fills it up."""
        table, count = self.table, self.count(step)
        positions = ops.arange(count if width is None else width, dtype="int32")
        if pad:
            positions = ops.minimum(positions, count - 1)
        batch = self._rows(engine.take(table.offsets, self.first + step) + positions)
        if table.extents is not None:
            batch = trees.map(lambda a, e: _crop(a, e, self.first + step), batch, table.extents)
        return batch._replace(count=count) if pad else batch


def _crop(array: Tensor, extents: dict[int, Tensor], index: Tensor) -> Tensor:
    for axis, lengths in extents.items():
        array = array[(*[slice(None)] * axis, slice(engine.take(lengths, index)))]
    return array
