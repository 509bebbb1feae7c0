"""`run.replay`: one client's work in one round, step by step."""

import contextlib
import functools
import itertools
import numbers
from typing import Any

import keras
import numpy as np
import pandas as pd

from workbench.algorithms.client import FULL_GRADIENT, TRAINING
from workbench.algorithms.process import ClientOutput
from workbench.data.federated import ClientId
from workbench.data.ids import as_id
from workbench.experiments.names import layer_names, named_weights
from workbench.experiments.rerun import ReplayError, Rerun, Retake
from workbench.experiments.run import Run
from workbench.loops.batches import Batches
from workbench.runtime import dropout, keys, trees
from workbench.runtime.model import Batch, calling
from workbench.runtime.weights import ModelWeights, layers_of


class Replay:
    """What one client did in one round. Steps count from 1; each part is computed when asked for.

    Attributes:
        round: The round, from 1.
        client: The client's id.
        status: As in `run.clients`.
        steps: How many batches it took.
    """

    def __init__(self, retake: Retake, client: ClientId) -> None:
        self.round, self.client, self.status = retake.round.number, client, retake.status[client]
        self._retake, self._member = retake, retake.members[client]
        self._model = retake.setup.model
        self._trains = (
            retake.setup.client_optimizer is not None
        )  # FedSGD only passes over its data.
        table, spans = retake.site.feed.load([self._member], retake.site.devices[0])
        self.steps = int((spans.steps if self._trains else spans.pass_steps)[0])
        self._batches = Batches(table, int(spans.first[0]), self.steps)
        self._start = retake.round.server.parts._replace(
            shared=retake.round.received, **self._member.state["weights"]
        )
        self._key = keys.fold(self._member.key, TRAINING if self._trains else FULL_GRADIENT)

    @functools.cached_property
    def batches(self) -> list[tuple[Any, ...]]:
        """For each step `(x, y)` or `(x, y, sample_weight)`, as the client trained on it."""
        batches = (trees.to_numpy(self._batches.fetch(i)) for i in range(self.steps))
        return [tuple(batch[: 2 if batch.sample_weight is None else 3]) for batch in batches]

    @functools.cached_property
    def masks(self) -> list[dict[str, np.ndarray]]:
        """For each step and each dropout layer, which units were kept. See `hidden_draws`."""
        return [self._masks_at(i) for i in range(self.steps)]

    @property
    def hidden_draws(self) -> list[str]:
        """The model's other random ops, whose draws are in the losses but not among the `masks`."""
        return self._retake.rerun.random_operations

    @functools.cached_property
    def losses(self) -> pd.Series:
        """Each step's loss on its batch, before the step."""
        index = pd.RangeIndex(1, self.steps + 1, name="step")
        if self._trains:
            so_far = (self._after(step).metrics for step in index)
            sums = [0.0, *(float(m["loss"]) * m["num_examples"] for m in so_far)]
            losses = np.diff(sums) / [int(self._batches.count(i)) for i in range(self.steps)]
        else:
            passes = (
                self._model.forward(self._start, self._batch(i), self._key, i)
                for i in range(self.steps)
            )
            losses = np.array([float(loss) for loss, _, _ in passes])
        return pd.Series(losses, index, name="loss")

    @functools.cached_property
    def update(self) -> dict[str, np.ndarray]:
        """What it sent for each shared weight, before any aggregator: for FedAvg, x - y."""
        names = self._model.layout.split(named_weights(self._model)).shared
        sent = (d * d.dtype.type(self._member.scale) for d in self._output.uploads["model"])
        return dict(zip(names, sent, strict=True))

    def weights(self, step: int | None = None) -> ModelWeights:
        """The client's weights after a step: 0 for those that it started from, None for its last."""
        if step is not None and not (_is_whole(step) and 0 <= step <= self.steps):
            raise ValueError(f"step must be a whole number from 0 to {self.steps}, not {step!r}.")
        if step == 0 or (not self._trains and step not in (None, self.steps)):
            return trees.to_numpy(self._model.layout.join(self._start))
        return self._after(self.steps if step is None else step).weights

    def plot(self) -> Any:
        """The losses, the masks and the size of the update."""
        from workbench.views.replay import plot_replay

        return plot_replay(self)

    def __repr__(self) -> str:
        return f"Replay(round={self.round}, client={self.client!r}, steps={self.steps})"

    def _repr_html_(self) -> str:
        from workbench.views.replay import describe_replay

        return describe_replay(self)

    @functools.cached_property
    def _output(self) -> ClientOutput:
        return self._retake.work(self._member)

    def _after(self, step: int) -> ClientOutput:
        if step >= self.steps or not self._trains:
            return self._output
        return self._retake.work(self._member._replace(work=step / self._planned_steps))

    @functools.cached_property
    def _planned_steps(self) -> int:
        """Those of a client that does not straggle."""
        site = self._retake.site
        return int(site.feed.load([self._member._replace(work=1.0)], site.devices[0])[1].steps[0])

    def _batch(self, i: int) -> Batch:
        return trees.map(keras.ops.convert_to_tensor, self._batches.fetch(i))

    def _masks_at(self, i: int) -> dict[str, np.ndarray]:
        model, masks = self._model, {}
        names = layer_names(model.keras)
        layers = [x for x in layers_of(model.keras) if dropout.is_stock(x) and x.rate > 0]
        if not layers:
            return {}

        def record(layer: keras.Layer, inputs: Any, training: bool = False) -> Any:
            if training:
                name = names[id(layer)]
                calls = itertools.chain([name], (f"{name} #{n}" for n in itertools.count(2)))
                kept = np.broadcast_to(dropout.mask(layer, inputs), inputs.shape)
                masks[next(call for call in calls if call not in masks)] = kept.copy()
            return inputs

        with model.scope(self._start, self._key, i), contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(calling(layer, functools.partial(record, layer)))
            model.predict(self._batch(i).x, training=True)
        return masks

    def _check(self) -> None:
        """Raises unless the client alone gives the loss that the run recorded for it."""
        table = self._retake.table
        recorded = table["loss"][list(table["client"]).index(self.client)]
        loss = self._output.metrics["loss"]
        if self.status != "non-finite" and not np.isclose(loss, recorded, rtol=1e-3):
            raise ReplayError(
                "not replayable",
                f"{self._retake.rerun.name} cannot be replayed client by client: alone, client "
                f"{self.client!r} has the loss {loss:.6g}, not {recorded:.6g}. Its draws depend "
                "on what ran before it.",
            )


def replay(run: Run, round: int, client: ClientId) -> Replay:
    if not (_is_whole(round) and 1 <= round <= run.rounds):
        raise ValueError(f"round must be a whole number from 1 to {run.rounds}, not {round!r}.")
    client, table = as_id(client), run.clients
    own = table[table["client"] == client].set_index("round")["status"]
    worked = own.index[~own.isin(["dropped", "empty"])].tolist()
    if round not in worked:
        raise ValueError(
            f"Client {client!r} did no work in round {round} (it was {own.get(round, 'not chosen')}). "
            + (f"It worked in the rounds {worked[:10]}." if worked else "See run.clients.")
        )
    rerun = Rerun(run)
    before, _ = itertools.islice(rerun.states(), round - 1, round + 1)
    result = Replay(Retake(rerun, before), client)
    result._check()
    return result


def _is_whole(number: Any) -> bool:
    return isinstance(number, numbers.Integral) and not isinstance(number, bool)
