"""A run's metrics on each client."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pandas as pd

from workbench.aggregators.metrics import sum_then_finalize
from workbench.algorithms import build_weighted_fed_avg
from workbench.algorithms import state as states
from workbench.algorithms.evaluation import Evaluator
from workbench.algorithms.process import LearningProcess
from workbench.algorithms.setup import Setup
from workbench.algorithms.site import Site
from workbench.algorithms.state import ServerState
from workbench.data.federated import FederatedData
from workbench.experiments.run import Run
from workbench.loops.planned import Batching, PlannedFeed
from workbench.optimizers import build_sgdm
from workbench.runtime import devices, trees


class Evaluation(pd.DataFrame):
    """A table with a row for each client, which also knows the figures over all of them."""

    _metadata = ["pooled"]  # noqa: RUF012  (pandas's own convention)
    pooled: dict[str, Any]

    @property
    def summary(self) -> pd.Series:
        """`pooled_` figures count each example once, `client_mean_` ones each client."""
        means = self[list(self.pooled)].mean(numeric_only=True).add_prefix("client_mean_")
        return pd.concat([pd.Series(self.pooled).add_prefix("pooled_"), means])

    def plot(self) -> Any:
        """The spread of each metric over the clients."""
        from workbench.views.spread import plot_spread

        return plot_spread(self)


def evaluate(
    run: Run,
    data: FederatedData,
    fine_tune: FederatedData | None,
    epochs: int,
    batch_size: int | None,
    hparams: Mapping[str, Any],
) -> Evaluation:
    for name, value in ("data", data), ("fine_tune", fine_tune):
        if not isinstance(value, FederatedData) and (value is not None or name == "data"):
            raise TypeError(
                f"{name} must be FederatedData, not a {type(value).__name__}. For pooled data use "
                "run.model().evaluate(x, y)."
            )
    process, state = _trainer(run, fine_tune is not None, hparams)
    where = run.devices if set(run.devices) <= set(devices.available()) else devices.resolve(None)
    site = None
    if fine_tune is not None:
        if missing := [client for client in data if client not in fine_tune]:
            raise ValueError(
                f"fine_tune has no client {missing[0]!r}. Split both from one data set with wb.data.split."
            )
        feed = PlannedFeed(fine_tune, Batching(batch_size, epochs), process.setup.model.floats)
        site = Site(process.programs, feed, where)
    ids, tallies = Evaluator(process.programs, data, where).tallies(state, site)

    metrics = process.setup.model.metrics
    rows = {c: metrics.finalize(trees.map(lambda x, i=i: x[i], tallies)) for i, c in enumerate(ids)}
    empty = metrics.finalize(metrics.zero())
    pooled = sum_then_finalize(metrics.finalize, tallies)
    del pooled["num_examples"], pooled["num_batches"]
    table = Evaluation(
        [{"client": c, **rows.get(c, empty)} for c in data],
        columns=["client", "num_examples", *pooled],
    )
    table.pooled = pooled
    return table


def _trainer(
    run: Run, trains: bool, hparams: Mapping[str, Any]
) -> tuple[LearningProcess, ServerState]:
    """The run's process, or plain SGD where it has none whose clients can train."""
    if run.pure_model is None:
        raise ValueError("This run has no model to evaluate. Pass model_fn to wb.load_run.")
    if run.experiment and (run.experiment.process.setup.client_optimizer or not trains):
        return run.experiment.process, run.experiment.process.set_hparams(run.state, hparams)
    if trains and "client_learning_rate" not in hparams:
        raise ValueError(
            "This run has no client optimizer to fine-tune with. Pass a rate for plain SGD, as "
            "hparams={'client_learning_rate': 0.01}."
        )
    model = run.pure_model
    options = {"batch_norm": model.batch_norm, "local_layers": model.local_layers}
    plain: Setup = build_weighted_fed_avg(model.model_fn, build_sgdm(), **options).setup
    process = LearningProcess(dataclasses.replace(plain, model=model))
    fresh = states.starting_from(process.setup, run.state.seed, run.state.weights)
    return process, process.set_hparams(run.state._replace(algorithm=fresh.algorithm), hparams)
