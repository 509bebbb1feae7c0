"""Federated algorithms, one paper a file, and the pieces for writing another."""

from workbench.algorithms.base import Algorithm, ClientResult, ClientWeighting
from workbench.algorithms.client import Client
from workbench.algorithms.fed_avg import build_unweighted_fed_avg, build_weighted_fed_avg
from workbench.algorithms.process import LearningProcess, build_process

__all__ = [
    "Algorithm",
    "Client",
    "ClientResult",
    "ClientWeighting",
    "LearningProcess",
    "build_process",
    "build_unweighted_fed_avg",
    "build_weighted_fed_avg",
]
