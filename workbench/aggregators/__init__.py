"""Ways to combine what clients send, one a file."""

from workbench.aggregators.averaging import mean
from workbench.aggregators.base import (
    Aggregate,
    AggregationFactory,
    Distributor,
    Message,
    Privacy,
    Sender,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
)
from workbench.aggregators.metrics import sum_then_finalize

__all__ = [
    "Aggregate",
    "AggregationFactory",
    "Distributor",
    "Message",
    "Privacy",
    "Sender",
    "UnweightedAggregationFactory",
    "WeightedAggregationFactory",
    "mean",
    "sum_then_finalize",
]
