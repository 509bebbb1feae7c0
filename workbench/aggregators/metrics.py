"""Ways to combine the clients' metrics.

A metrics aggregator is a function `(finalize, tallies) -> dict`. `tallies` is a nest of NumPy
arrays with a first axis of clients, and `finalize` turns a nest without that axis into the metrics.
One with the attribute `is_secure = True` counts as secure.
"""

from collections.abc import Callable
from typing import Any

from workbench.runtime import trees
from workbench.runtime.trees import Tree

Finalize = Callable[[Tree], dict[str, Any]]
MetricsAggregator = Callable[[Finalize, Tree], dict[str, Any]]


def sum_then_finalize(finalize: Finalize, tallies: Tree) -> dict[str, Any]:
    """The metrics of the pooled examples, also for those that are not means, such as AUC."""
    return finalize(trees.map(lambda x: x.sum(axis=0, dtype="float64"), tallies))
