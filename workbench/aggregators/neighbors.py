"""Nearest-neighbour mixing, which brings honest updates together before a robust rule sees them.

Allouah et al., "Fixing by Mixing: A Recipe for Optimal Byzantine ML under Heterogeneity" (2023).
"""

import dataclasses
import functools

import numpy as np
from keras import ops

from workbench.aggregators import base, cohort
from workbench.aggregators.base import Aggregate, AggregationFactory, Message, Sender
from workbench.aggregators.stage import Stage, wrap
from workbench.backend import Tensor, Tree, keys, trees
from workbench.checks import check_number, warn


@dataclasses.dataclass(frozen=True)
class NeighborMixing(Stage):
    num_attackers: int

    streams = False

    def __post_init__(self) -> None:
        within = [*base.stages(self.inner)]
        if any(stage.is_secure or stage.privacy for stage in within):
            raise ValueError(
                "nearest_neighbor_mixing shows the server each client's update, and spreads it "
                "over the others', so a secure sum or a private aggregator inside it would not "
                "keep its promise. Wrap a robust rule, such as wb.aggregators.median()."
            )
        if any(hasattr(stage, "codec") for stage in within):
            raise ValueError(
                "What is inside nearest_neighbor_mixing runs on the server, where compression "
                "saves nothing. Put it around, as in top_k(nearest_neighbor_mixing(median()), 0.1)."
            )

    def initialize_client(self, specs: Tree) -> None:
        if self.inner.initialize_client(specs) is not None:
            raise ValueError(
                "What is inside nearest_neighbor_mixing runs on the server, and can keep nothing "
                "on the clients. Put the stage that does so around the mixing."
            )

    def num_bytes(self, specs: Tree) -> int:
        return trees.num_bytes(specs)

    def decode(self, state: Tree, total: Message, key: Tensor) -> Aggregate:
        values, weights = cohort.on_host(total.stacked)
        near, count = self._neighbours(values), np.int32(len(weights))
        # The server plays each client for the inner rule, with the mixture as its update.
        key, common, *own = _keys(key, 2 + len(near))
        messages = []
        for i, row in enumerate(near):
            mixture = trees.map(lambda x, row=row: x[row].mean(0, dtype="float64"), values)
            sender = Sender(weights[i], own[i], common, np.int32(i), count)
            sender = trees.map(ops.convert_to_tensor, sender)
            messages.append(self.inner.encode(state, cohort.as_tensors(mixture, values), sender))
        summed, stacked = zip(*messages, strict=True)
        stacked = trees.map(lambda *each: ops.convert_to_tensor(np.stack(each)), *stacked)
        out = self.inner.decode(state, Message(functools.reduce(trees.add, summed), stacked), key)
        columns = _traced_back(out.measurements.get("clients", {}), near)
        return out._replace(measurements=out.measurements | {"clients": columns})

    def _neighbours(self, values: Tree) -> np.ndarray:
        """A boolean matrix, whose row i says which clients' updates go into client i's mixture."""
        squared = cohort.squared_distances(values)
        count = len(squared)
        if count < (needed := 2 * self.num_attackers + 1):  # As drop-outs can make any cohort.
            warn(
                f"Mixing needs {needed} clients to withstand num_attackers={self.num_attackers}, "
                "and withstands fewer in a smaller cohort, such as this one. Take more clients.",
                RuntimeWarning,
            )
        np.fill_diagonal(squared, -1)
        ranks = np.argsort(np.argsort(squared, axis=1, kind="stable"), axis=1)
        return ranks < count - min(self.num_attackers, (count - 1) // 2)


def _keys(key: Tensor, count: int) -> list[Tensor]:
    """`keys.fold(key, i)` for each i below the count. A rule that draws nothing needs no key."""
    if key is None:
        return [None] * count
    words = keys.words_at(np.asarray(key), np.arange(2 * count, dtype="uint32"))
    return [ops.convert_to_tensor(pair) for pair in words.reshape(count, 2)]


def _traced_back(columns: dict[str, Tensor], near: np.ndarray) -> dict[str, Tensor]:
    """The inner rule's columns, with those that allow it made to speak of clients' own updates."""
    columns = columns | {"num_mixtures": near.sum(0)}
    if "kept" in columns:
        columns["kept"] = near[np.asarray(columns["kept"], bool)].any(0)
    if "weight_share" in columns:
        columns["weight_share"] = np.einsum("i,ij", columns["weight_share"], near) / near[0].sum()
    return columns


class WeightedNeighborMixing(NeighborMixing, base.WeightedAggregationFactory):
    def encode(self, state: Tree, value: Tree, sender: Sender) -> Message:
        return Message(stacked=cohort.WeightedValue(value, sender.weight))


class UnweightedNeighborMixing(NeighborMixing, base.UnweightedAggregationFactory):
    def encode(self, state: Tree, value: Tree, sender: Sender) -> Message:
        return Message(stacked=value)


def nearest_neighbor_mixing(
    inner: AggregationFactory, num_attackers: int = 1
) -> AggregationFactory:
    """`inner`, after the server has replaced each update by the mean of those nearest to it.

    When clients' data differ, so do their honest updates, and a robust rule throws much of them
    away. Mixing brings them together first. Of n clients, of which f may attack, each one's update
    becomes its *mixture*:

        the plain mean of the n - f updates nearest to it, itself included

    Distances are Euclidean, and in a tie the first id is nearer. All of a round's updates are held
    in memory at once. Compression goes around this stage; clipping may go on either side. It cannot
    be combined with `secure_sum` or a private aggregator.

    `run.clients` gains `num_mixtures`, the number of mixtures that a client's update went into.
    The inner rule's `kept` says whether it went into one that was kept, and `weight_share` is its
    share of the result. Any other column of that rule describes the client's mixture.

    Allouah, Farhadkhani, Guerraoui, Gupta, Pinot and Stephan (2023), "Fixing by Mixing: A Recipe
    for Optimal Byzantine ML under Heterogeneity", https://arxiv.org/abs/2302.01772. The paper needs
    n > 2f. A round with fewer clients goes on here, with a warning and a smaller f.

    Args:
        inner: The rule that gets the mixtures, such as `median()` or one of your own. The result is
            weighted if this one is, and a mixture then has its client's weight.
        num_attackers: f, the most attackers to withstand in a round.

    Example:
        The mixtures are 3, 3, 3 and 36, where the median alone would give 4:

        >>> import workbench as wb
        >>> import numpy as np
        >>> rule = wb.aggregators.nearest_neighbor_mixing(wb.aggregators.median(), num_attackers=1)
        >>> total = wb.aggregators.Message(stacked=np.float32([1, 2, 6, 100]))
        >>> _, result, measurements = rule.decode({}, total, key=None)
        >>> float(result), measurements["clients"]["num_mixtures"].tolist()
        (3.0, [3, 4, 4, 1])
    """
    check_number("num_attackers", num_attackers, whole=True, at_least=0)
    return wrap(inner, WeightedNeighborMixing, UnweightedNeighborMixing, int(num_attackers))
