"""The metrics of a state's weights on data that they were not trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.aggregators.metrics import sum_then_finalize
from workbench.algorithms import tasks
from workbench.algorithms.programs import Programs
from workbench.algorithms.site import Site
from workbench.algorithms.state import ServerState, with_scheduled_rate
from workbench.algorithms.tasks import Broadcast
from workbench.data.federated import ClientId, FederatedData, from_clients
from workbench.loops import blocks
from workbench.loops.feeds import Member
from workbench.loops.planned import Batching, PlannedFeed
from workbench.runtime import building, keys, traits, trees
from workbench.runtime.trees import Tree

BATCH_SIZE = 512
WHOLE_BATCH_SIZE = 8192
"""For a loss that may not be a mean over rows, which only one batch gives exactly."""
POOLED = "test_data"
"""The id that errors use for pooled data."""


class Evaluator:
    def __init__(self, programs: Programs, data: FederatedData, devices: tuple[str, ...]) -> None:
        self._model, self.data = programs.setup.model, data
        building.refuse_override(self._model.keras, "test_step")
        sample = PlannedFeed(data, Batching(), self._model.floats).sample()
        if sample is None:
            raise ValueError("The data to evaluate on has no examples.")
        programs.fit(*sample)
        size = BATCH_SIZE if traits.is_mean_over_rows(self._model) else WHOLE_BATCH_SIZE
        feed = PlannedFeed(data, Batching(size, shuffle=False), self._model.floats)
        self._site = Site(programs, feed, devices)

    @classmethod
    def pooling(cls, programs: Programs, data: Any, devices: tuple[str, ...]) -> "Evaluator":
        """For the pooled figures alone. Clients are kept apart only where they have to be."""
        if not isinstance(data, FederatedData):
            return cls(programs, from_clients({POOLED: data}), devices)
        apart = cls(programs, data, devices)  # Its errors name the client.
        if data.on_demand or programs.setup.model.layout.is_personal:
            return apart
        return cls(programs, from_clients({POOLED: data.pooled()}), devices)

    def pooled(self, state: ServerState) -> dict[str, Any]:
        """The metrics over all examples together."""
        return sum_then_finalize(self._model.metrics.finalize, self.tallies(state)[1])

    def tallies(
        self, state: ServerState, fine_tune: Site | None = None
    ) -> tuple[list[ClientId], Tree]:
        """The clients that have examples, and their stacked tallies.

        Each uses its own local weights, after training on its data at `fine_tune` if that is given.
        """
        parts = self._model.layout.split(state.weights)
        ids, reports = [], []
        for chunk in blocks.chunks(self.data.client_ids, 32 if fine_tune else 4096):
            members = self._members(state, chunk, "evaluate")
            if fine_tune:
                broadcast = Broadcast(parts, with_scheduled_rate(fine_tune.programs.setup, state))
                tuned = fine_tune.run(
                    tasks.fine_tune, broadcast, self._members(state, chunk, "fine-tune")
                )
                own = dict(zip(tuned.ids, tuned.kept, strict=True))
                untuned = {role: w for role, w in parts._asdict().items() if role != "frozen"}
                members = [
                    m._replace(
                        state={**m.state, "weights": own.get(m.id, untuned | m.state["weights"])}
                    )
                    for m in members
                ]
            done = self._site.run(tasks.evaluate, Broadcast(parts, {}), members)
            ids += done.ids
            reports += done.reports
        return ids, trees.map(lambda *rows: np.concatenate(rows), *reports)["tally"]

    def _members(self, state: ServerState, ids: Sequence[ClientId], purpose: str) -> list[Member]:
        new = {"weights": tasks.personal(self._model.layout.split(state.weights))}
        return [
            Member(
                client,
                keys.derive(state.seed, purpose, state.round, client),
                state={"algorithm": None, "weights": state.clients.get(client, new)["weights"]},
            )
            for client in ids
        ]
