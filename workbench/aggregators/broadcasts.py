"""Compressed downloads, for `model_distributor`. The server keeps its own weights exact."""

import dataclasses
from typing import ClassVar

from workbench.aggregators.base import Distributor
from workbench.aggregators.codecs import Codec, Quantizer, Sparsifier
from workbench.backend import Tensor, Tree, trees


@dataclasses.dataclass(frozen=True)
class CodedBroadcast(Distributor):
    codec: Codec
    _hparam_paths: ClassVar = {"bits": "codec.bits"}

    def next(self, state: Tree, weights: Tree, key: Tensor) -> tuple[Tree, Tree]:
        return state, self.codec.round_trip(weights, key)

    def num_bytes(self, specs: Tree) -> int:
        return self.codec.num_bytes(specs)


class DifferenceBroadcast(CodedBroadcast):
    def initialize(self, weights: Tree) -> Tree:
        return {"received": weights}

    def next(self, state: Tree, weights: Tree, key: Tensor) -> tuple[Tree, Tree]:
        change = self.codec.round_trip(trees.subtract(weights, state["received"]), key)
        received = trees.add(state["received"], change)
        return {"received": received}, received


def quantized_broadcast(bits: int = 8, *, threshold: int = 0) -> Distributor:
    """Smaller downloads, in which the weights are *quantised*: rounded to a few levels.

    Give it to an algorithm's builder as `model_distributor`. Each tensor has 2**bits levels, evenly
    spaced from its least element to its greatest. An element goes at random to one of the two
    levels beside it, so that it is right on average. All of a round's clients get the same rounded
    weights, and the server keeps its own exact. A tensor counts in `bytes_down` as `bits` for each
    element and 8 bytes for its range, or as its plain size if that is less.

    Caldas et al. (2018) compress downloads in "Expanding the Reach of Federated Learning by
    Reducing Client Resource Requirements", https://arxiv.org/abs/1812.07210. Of their methods, this
    has only the rounding.

    Args:
        bits: For each element, from 1 to 16.
        threshold: A tensor with at most this many elements is sent as it is.

    Example:
        One bit leaves only the least and the greatest value:

        >>> import workbench as wb
        >>> import numpy as np
        >>> broadcast, weights = wb.aggregators.quantized_broadcast(1), np.float32([1, 2, 3, 4])
        >>> _, received = broadcast.next({}, weights, wb.keys.derive(0, "example"))
        >>> np.unique(received).tolist()
        [1.0, 4.0]
    """
    return CodedBroadcast(Quantizer(threshold, bits))


def top_k_broadcast(fraction: float, *, threshold: int = 0) -> Distributor:
    """Smaller downloads, in which only the weights that have changed most are brought up to date.

    Give it to an algorithm's builder as `model_distributor`. The server keeps its own weights
    exact, and remembers what the clients hold, which is the initial weights at first. In each round

        held += the largest `fraction` of (weights - held), for each tensor

    What is left out stays in the difference, and is sent later.

    A tensor counts in `bytes_down` as a value and a 4-byte index for each element sent, or as its
    plain size if that is less. That assumes a client which holds the previous round's weights:
    neither its first download nor catching up after missed rounds is counted.

    Args:
        fraction: The share of elements to send, above 0 and at most 1. Their number is rounded up.
        threshold: A tensor with at most this many elements is sent whole.

    Example:
        One element of four arrives in each round:

        >>> import workbench as wb
        >>> import numpy as np
        >>> broadcast, key = wb.aggregators.top_k_broadcast(0.25), wb.keys.derive(0, "example")
        >>> state = broadcast.initialize(np.float32([0, 0, 0, 0]))
        >>> for _ in range(2):
        ...     state, held = broadcast.next(state, np.float32([1, -4, 3, 2]), key)
        ...     print(np.array(held).tolist())
        [0.0, -4.0, 0.0, 0.0]
        [0.0, -4.0, 3.0, 0.0]
    """
    return DifferenceBroadcast(Sparsifier(threshold, fraction))
