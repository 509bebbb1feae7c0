"""The one round that every algorithm shares.

The server broadcasts its weights, the executor runs the algorithm's `client_update` on each client
of the *cohort* (those chosen for the round), and the server applies the aggregate. Under
asynchrony the cohort is those whose updates arrive, each with the weights that it once downloaded.
Without a server each client has its own weights, and mixing takes the place of the server's step.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.backend import Tree, engine, keys, trees
from workbench.core import blocks, rates, reports, server, tasks
from workbench.core.asynchronous import Asynchronous, staleness_weight
from workbench.core.blocks import BlockResult
from workbench.core.decentralized import Decentralized, graph_of, require_nodes
from workbench.core.executor import Executor
from workbench.core.hooks import ShortTracebacks
from workbench.core.mixing import mix
from workbench.core.personal import only_weights
from workbench.core.reports import USABLE, Traffic
from workbench.core.server import Aggregates
from workbench.core.setup import of_slot
from workbench.core.state import ServerState, of_new_client
from workbench.core.tasks import Broadcast
from workbench.core.trips import Clock, Trip
from workbench.data import ClientId
from workbench.graphs import Neighbours
from workbench.loops.sources import Participant


class LearningProcessOutput(NamedTuple):
    """What `process.next` returns.

    Attributes:
        state: The state after the round.
        metrics: `metrics["client_work"]["train"]` has the loss and the model's metrics during
            training. The other keys are "aggregator" (its measurements), "clients" (columns with
            an entry for each), "learning_rates" (those that change by round), "skipped",
            "bytes_up", "bytes_down", "placement", and "server" for what `server.log` was given.
    """

    state: ServerState
    metrics: dict[str, Any]


class Round:
    """The round after `state`, with each client of the `cohort` in full, or those of `enrol`."""

    def __init__(
        self, executor: Executor, state: ServerState, cohort: Sequence[ClientId] = ()
    ) -> None:
        self.executor, self.state, self.doubts = executor, state, list[str]()
        self.setup, self.number = executor.cache.setup, state.round + 1
        weights, key = self.setup.model.layout.split(state.weights), self.key("clients")
        algorithm = rates.scheduled(self.setup, state.algorithm, state.round)
        hparams = trees.map(np.float32, state.hparams)
        facts = np.int32(0), np.int32(self.number), executor.source.mean_examples, hparams
        held = Broadcast(weights, algorithm, state.aggregators, key, *facts)
        self.held: Broadcast = engine.put(held, executor.devices[0])  # As the server holds it.
        # Clients get the server's very weights, unless a distributor compresses them.
        self.distributor, received = state.distributor, weights.shared
        if distribute := executor.cache.distribute:
            sent = distribute(state.distributor, weights.shared, self.key("broadcast"), hparams)
            self.distributor, received = sent
        self.sent = self.held._replace(
            weights=self.held.weights._replace(shared=received), cohort_size=np.int32(1)
        )
        # From a broadcast and the participants. An attack may put its own function here.
        self.updates: Callable[..., BlockResult] = functools.partial(executor.run, tasks.update)
        self.used_up = set(state.took_part or ())
        self._left: dict[Trip, Tree] = {}
        self.enrol([Trip(client, self.number) for client in cohort])

    def enrol(
        self, trips: Sequence[Trip], polled: Collection[ClientId] = (), clock: Clock | None = None
    ) -> None:
        """Sets the trips that end in this round, in the order of ids, and the clock after it.

        `polled` are the clients whose losses the server has asked for, to choose the cohort.
        """
        self.trips, self._polled, self._clock = trips, polled, clock or self.state.clock
        if again := [trip.client for trip in trips if trip.client in self.used_up]:
            raise ValueError(
                f"Client {again[0]!r} is chosen again in round {self.number}, but the private "
                f"aggregator allows each client one round in {self.setup.once_in}. Use "
                "clients_per_round in wb.train, which draws among the others, or restart sooner."
            )
        steps = self.executor.source.steps([trip.client for trip in trips])
        self.status = [_status(t, steps is not None and not steps[i]) for i, t in enumerate(trips)]
        if clock and clock.in_flight:
            rounds = sorted({trip.round for trip in clock.in_flight})
            self._clock = clock._replace(versions={r: self._versions[r] for r in rounds})

    def run(self) -> LearningProcessOutput:
        # A client may prove unusable only after it has been added to a sum. Starting again without
        # it gives the very bits of a round that it never joined, and lets secure masks cancel.
        while participants := self.participants():
            if sent := self.broadcast(participants):
                broadcast, earlier = sent
                result = self.updates(broadcast, participants)
                if self._all_usable(participants, result):
                    return self._finish(earlier, result)
        if self.setup.privacy:  # Its noise must not tell that nobody came.
            return self._finish({}, None)
        return self._output(self.state, None, None)

    def losses(self) -> dict[ClientId, tuple[float, int]]:
        """Each client's loss on all its examples, if it has any, and how many those are."""
        metrics = self.setup.model.metrics
        asked = [
            p._replace(state=only_weights(p.state["weights"]), staleness=None)
            for p in self.participants()
        ]
        if not asked:
            return {}
        result = self.executor.run(tasks.poll, Broadcast(self.sent.weights, {}), asked)
        each = blocks.by_id(result.ids, result.report) if result.ids else {}
        return {
            c: (metrics.loss_values(s)["loss"], int(s["num_examples"])) for c, s in each.items()
        }

    def participants(self) -> list[Participant]:
        """The clients that are usable, as far as is known, each with its key and its state."""
        found = list[Participant]()
        for _, same in itertools.groupby((self.trips[i] for i in self._usable), lambda t: t.client):
            for nth, trip in enumerate(trips := [*same]):
                found.append(self.participant(trip, len(found), trips[:nth]))
        return found

    def participant(self, trip: Trip, position: int, earlier: Sequence[Trip] = ()) -> Participant:
        """`earlier` are the same client's trips that have ended in this round, and left a state."""
        client, began, algorithm = trip.client, trip.round, self.setup.algorithm
        own = self.state.clients.get(client)
        if earlier and trees.leaves(self._new_client):
            own = self._left_by(earlier)
        again = [trip.repeat] if trip.repeat else []
        key = keys.derive(self.state.seed, "client", began, client, *again)
        found = Participant(
            client, key, position, trip.fraction, trip.scale, own or self._new_client
        )
        if not isinstance(algorithm, Asynchronous):
            return found
        version, staleness = self._versions[began], self.number - began
        if own is None and found.state["algorithm"] is not None:
            then = self.setup.model.layout.join(self.held.weights._replace(**version["weights"]))
            own = of_new_client(self.setup, self.state._replace(round=began - 1, weights=then))
        own = own or found.state
        own = own | {"weights": own["weights"] | version["weights"], "sent": version["state"]}
        return found._replace(
            state=own, staleness=(staleness, staleness_weight(algorithm, staleness))
        )

    def _left_by(self, trips: Sequence[Trip]) -> Tree:
        """What a client keeps after these. They run once for this, and again with the cohort."""
        if (last := trips[-1]) not in self._left:
            alone = self.participant(last, 0, trips[:-1])
            result = self.executor.run(tasks.update, self.sent, [alone])
            is_usable = result.ids and np.isfinite(result.report["checked"][0])
            self._left[last] = result.kept[0]["state"] if is_usable else alone.state
        return self._left[last]

    def broadcast(self, participants: list[Participant]) -> tuple[Broadcast, Aggregates] | None:
        """What clients get for their update, and the aggregates of a first pass, if there is one.

        It is None if that pass has found an unusable client.
        """
        broadcast = self.sent._replace(cohort_size=np.int32(len(participants)))
        if self.setup.algorithm.client_prepare is None:
            return broadcast, {}
        result = self.executor.run(tasks.prepare, broadcast, participants)
        if not self._all_usable(participants, result):
            return None
        decode, key = self.executor.cache.decode, self.key("server")
        earlier = decode(broadcast.aggregators, result.totals, key, broadcast.hparams)
        means = {slot: aggregate.result for slot, aggregate in earlier.items()}
        return broadcast._replace(state=broadcast.state | means), earlier

    @functools.cached_property
    def _new_client(self) -> dict[str, Tree]:
        # From the weights on the device, where later states are too.
        held = self.setup.model.layout.join(self.held.weights)
        return of_new_client(self.setup, self.state._replace(weights=held))

    @functools.cached_property
    def _versions(self) -> dict[int, Tree]:
        """What asynchronous clients have downloaded, by round."""
        weights = {"shared": self.sent.weights.shared, "statistics": self.sent.weights.statistics}
        state = {name: v for name, v in self.held.state.items() if name != "server_optimizer"}
        earlier = self.state.clock.versions if self.state.clock else {}
        return earlier | {self.number: {"weights": weights, "state": state}}

    @functools.cached_property
    def graph(self) -> Neighbours | None:
        """Each node's neighbours, if there is no server."""
        algorithm = self.setup.algorithm
        return graph_of(algorithm, self.number) if isinstance(algorithm, Decentralized) else None

    @functools.cached_property
    def traffic(self) -> Traffic:
        return Traffic.of(self.setup.tuned(self.state.hparams), self.held)

    def key(self, purpose: str) -> np.ndarray:
        return keys.derive(self.state.seed, purpose, self.number)

    @property
    def _usable(self) -> list[int]:
        """Places in `trips`. A participant's position is a place in this list."""
        return [i for i, status in enumerate(self.status) if status in USABLE]

    @property
    def _present(self) -> set[ClientId]:
        """The nodes that meet their neighbours. One without examples still passes models on."""
        each = zip(self.trips, self.status, strict=True)
        return {
            t.client for t, status in each if t.fraction and not t.late and status != "non-finite"
        }

    def _all_usable(self, participants: list[Participant], result: BlockResult) -> bool:
        """Whether they all had examples and finite results. The others get their status."""
        bad = dict.fromkeys({p.position for p in participants} - {*result.positions}, "empty")
        checked, usable = result.report["checked"] if result.ids else [], self._usable
        bad |= {result.positions[i]: "non-finite" for i in np.flatnonzero(~np.isfinite(checked))}
        for position, status in bad.items():
            self.status[usable[position]] = status
        return not bad

    def _finish(self, earlier: Aggregates, result: BlockResult | None) -> LearningProcessOutput:
        """The server's step, and the state after it."""
        held = self.held._replace(cohort_size=np.int32(len(self._usable)))
        clients = self.state.clients
        if result:
            self.doubts += [*result.report["doubts"], *self._lost_state(result)]
        if result and trees.leaves(result.kept[0]["state"]):
            kept = zip(result.ids, result.kept, strict=True)
            clients = clients | {client: own["state"] for client, own in kept}
        with ShortTracebacks(), engine.on(self.executor.devices[0]):
            if self.graph:
                new, clients = self._mixed(self.graph, clients, self._present)
            else:
                totals = result.totals if result else server.no_messages(self.setup, held)
                statistics: Tree = result.summed["statistics"] if result else ([], np.float32(1))
                uploads = (result.stacked("uploads") or None) if result else None
                finish, key = self.executor.cache.finish, self.key("server")
                new = finish(held, earlier, totals, statistics, uploads, key)
        by_role = held.weights._replace(shared=new.shared, statistics=new.statistics)
        state = self.state._replace(
            weights=self.setup.model.layout.join(by_role),
            algorithm=rates.undecayed(self.setup, new.state, self.state.algorithm),
            aggregators=new.aggregators,
            distributor=self.distributor,
            clients=clients,
        )
        return self._output(state, result, new)

    def _mixed(
        self, graph: Neighbours, clients: dict[ClientId, Tree], present: Collection[ClientId]
    ) -> tuple[server.ServerUpdate, dict[ClientId, Tree]]:
        require_nodes(graph, [*{**graph, **clients}])  # `process.next` may have brought others.
        nodes = {node: clients.get(node) or self._new_client for node in graph}
        return mix(graph, nodes, present, self.held)

    def _lost_state(self, result: BlockResult) -> list[str]:
        if (
            result.kept[0]["state"]["algorithm"] is not None
            or self._new_client["algorithm"] is None
        ):
            return []
        return [
            f"{type(self.setup.algorithm).__name__}.initialize_client gives clients a state, but "
            "client_update returns none, so they keep nothing from round to round. Return it as "
            "the third value: ClientResult(work, uploads, new_state)."
        ]

    def _output(
        self, state: ServerState, result: BlockResult | None, new: server.ServerUpdate | None
    ) -> LearningProcessOutput:
        metrics = self.setup.model.metrics
        if result:
            train = self.setup.metrics_aggregator(metrics.finalize, result.report["sums"])
        else:
            train = metrics.finalize(metrics.zero())
        table = reports.of_trips(self.trips, self.status, result.report if result else None)
        if self.setup.is_asynchronous:
            table["staleness"] = [self.number - trip.round for trip in self.trips]
        table = reports.with_logs(table, result.report["log"] if result else {})
        measurements, log = trees.map(_plain, (new.measurements, new.log) if new else ({}, {}))
        for slot, measured in measurements.items():
            if isinstance(measured.get("clients"), dict):
                columns = measured.pop("clients").items()
                table = reports.with_logs(table, {of_slot(slot, n): v for n, v in columns})
        up, down = self.traffic.total(table, self._polled)
        if self.graph:
            log = log or self._mixed(self.graph, state.clients, ())[0].log  # Of a skipped round.
            up, down = self.traffic.over_edges(self.graph, self._present if new else ()), 0
        found = {
            "client_work": {"train": train},
            "aggregator": measurements,
            "server": log,
            "clients": table,
            "learning_rates": rates.changing(self.setup, self.state.algorithm, self.held.state),
            "skipped": new is None,
            "bytes_up": up,
            "bytes_down": down,
            "placement": dict(result.placement) if result else {},
        }
        if once_in := self.setup.once_in:
            took_part = [*(self.state.took_part or ()), *(trip.client for trip in self.trips)]
            state = state._replace(took_part=took_part if self.number % once_in else None)
        return LearningProcessOutput(state._replace(round=self.number, clock=self._clock), found)


def _status(trip: Trip, is_empty: bool) -> str:
    if is_empty or not trip.fraction:
        return "empty" if is_empty else "dropped"
    return "late" if trip.late else "straggler" if trip.fraction < 1 else "ok"


def _plain(value: Tree) -> Any:
    return np.asarray(value).tolist()
