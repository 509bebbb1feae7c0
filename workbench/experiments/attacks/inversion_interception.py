"""What a server sees of one client's work in a replayed round, kept apart from the truth."""

import itertools
import re
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from workbench.aggregators import AggregationFactory, Message, stages
from workbench.aggregators.cohort import WeightedValue
from workbench.aggregators.neighbors import NeighborMixing
from workbench.backend import Tree, trees
from workbench.core import tasks
from workbench.core.blocks import BlockResult
from workbench.experiments.attacks.inversion_evidence import Evidence, flattened
from workbench.experiments.attacks.inversion_scores import Truth
from workbench.loops.sources import Participant
from workbench.model import layers_of

if TYPE_CHECKING:
    from workbench.forensics.client_replay import ClientReplay
    from workbench.forensics.run_replay import RoundReplay, Row

_FOR_CODES = ("Embedding", "CategoryEncoding", "IntegerLookup", "Hashing", "HashedCrossing")
_OTHER_CLIENTS, _ROWS_OF_EACH = 10, 100


def intercept(work: "ClientReplay", before_noise: bool) -> tuple[Evidence, Truth]:
    within, setup = work.within, work.within.setup
    blank = trees.map(lambda a: np.zeros((1, *a.shape[1:]), a.dtype), work.batch(0)[:2])
    _require_attackable(work, blank, before_noise)
    aggregator = setup.aggregators["model"]
    is_noisy = bool(aggregator.privacy) and not before_noise
    is_secure = any(stage.is_secure for stage in stages(aggregator))
    cohort = within.cohort
    if is_noisy or is_secure:
        senders, result = cohort, within.round.updates(within.broadcast, [*cohort.values()])
        what = "noisy aggregate" if is_noisy else "secure sum"
        words = f"the {what} of the updates of {_some(len(senders), 'client')}"
    else:
        senders, result = {work.row: cohort[work.row]}, _sent_by(within, work.row)
        words = f"the update of client {work.participant.id!r}"
    update = _decoded(within, aggregator, result, is_noisy)

    batches = _batches(work, [*senders.values()])
    count = len(np.unique(np.concatenate(batches)))
    on_client = itertools.takewhile(lambda s: not isinstance(s, NeighborMixing), stages(aggregator))
    applied = [_name(stage) for stage in on_client if hasattr(stage, "inner")]
    applied = ["DP-SGD"] * bool(setup.client_privacy) + [n for n in applied if n != "secure sum"]
    words += f", from {'about ' * bool(setup.client_privacy)}{_some(count, 'row')}"
    words += f" in {_some(len(batches), 'step')}" + f", after {' and '.join(applied)}" * bool(
        applied
    )
    words += ", inside the private aggregator before its noise" * before_noise
    if unused := [slot for slot in setup.algorithm.slots if slot != "model"]:
        words += f", leaving aside the upload {' and '.join(map(repr, unused))}"
    # Under asynchrony its state has the version that it downloaded. The rest there is its own.
    own = work.participant.state["weights"] if setup.is_asynchronous else {}
    sent = within.round.sent.weights._replace(
        **{r: own[r] for r in {"shared", "statistics"} & {*own}}
    )
    evidence = Evidence(work.model, sent, update, count, batches, _rate(within), blank, words)
    return evidence, _truth(work, {client for client, _ in senders})


def _require_attackable(work: "ClientReplay", blank: Tree, before_noise: bool) -> None:
    setup, method = work.within.setup, type(work.within.setup.algorithm).__name__
    if setup.is_decentralized:
        raise ValueError(
            "Gossip has no server, and its nodes send whole models in place of updates. Train the "
            "same clients with build_weighted_fed_avg to see what one round's update gives away."
        )
    like = [tuple(w.shape) for w in work.start.shared]
    if not setup.shares_model or [np.shape(d) for d in trees.leaves(work.update)] != like:
        raise ValueError(
            f"{method} sends no update of the model's weights, so there is no gradient to invert. "
            "Use a method that does, such as build_weighted_fed_avg."
        )
    if before_noise and not setup.aggregators["model"].privacy:
        raise ValueError(
            "before_noise looks inside a private aggregator, such as dp_aggregator, and this run "
            "has none. Leave it out. DP-SGD adds its noise on the client, where no server can look."
        )
    if work.within.status[work.row] == "non-finite":
        raise ValueError(
            f"Client {work.participant.id!r} had a non-finite update in that round, which the "
            "server did not use. Choose one whose status in run.clients is 'ok'."
        )
    codes = tuple(getattr(keras.layers, name) for name in _FOR_CODES)
    kinds = {a.dtype.kind for a in trees.leaves(blank)}
    has_whole = any(a.dtype.kind != "f" for a in trees.leaves(blank[0]))
    layers = layers_of(work.model.keras)
    if (
        kinds - {*"biuf"}
        or isinstance(layers[1:][0], codes)
        or (has_whole and any(isinstance(layer, codes) for layer in layers))
    ):
        raise ValueError(
            "This model reads text, tokens or codes of categories, which no division or small step "
            "can rebuild. Use pictures, or a table of numbers with its categories one-hot."
        )
    if work.within.run_replay.counts_draws:
        raise ValueError(
            f"This model draws from the stateful op {work.within.run_replay.stateful_operations[0]}"
            ", so one client's message cannot be had again. Use keras.layers.Dropout."
        )


def require_start(work: "ClientReplay", evidence: Evidence) -> None:
    """Optimisation repeats the client's training from the weights sent, so it must begin there."""
    if work.trains and work._reported[1] >= 0:
        start = work.model.layout.split(work.after(0).weights).shared
        if not all(map(np.array_equal, start, evidence.weights.shared)):
            raise ValueError(
                f"In {type(work.within.setup.algorithm).__name__} a client does not train from the "
                "server's one model, which optimisation needs. Use a method in which it does, such "
                "as build_weighted_fed_avg, or a first dense layer and method='analytic'."
            )


def _sent_by(within: "RoundReplay", row: "Row") -> BlockResult:
    """One client's message."""
    if forger := within.forgers.get(row):
        return within.executor.run(tasks.send, within.broadcast, [forger])
    return within.executor.run(tasks.update, within.broadcast, [within.cohort[row]])


def _decoded(
    within: "RoundReplay", aggregator: AggregationFactory, result: BlockResult, is_noisy: bool
) -> list[np.ndarray]:
    """What the messages say about the weights, by the aggregator's own `decode`."""
    total, state = result.totals["model"], within.broadcast.aggregators["model"]
    key = tasks.slot_key(within.setup, within.round.key("server"), "model")

    def decode(message: Message) -> list[np.ndarray]:
        return _floats(aggregator.decode(state, message, key).result)

    first = result.kept[0]["messages"]["model"]
    alone = _floats(first.value if isinstance(first, WeightedValue) else first)
    shapes = [tuple(w.shape) for w in within.broadcast.weights.shared]
    if len(result.ids) == 1 and not is_noisy and [x.shape for x in alone] == shapes:
        update = alone  # A rule such as Krum gets each update as it is, and decodes no single one.
    elif aggregator.privacy and not is_noisy:  # The same key gives the same noise.
        update = [
            a - b for a, b in zip(decode(total), decode(trees.zeros_like(total)), strict=True)
        ]
    else:
        update = decode(total)
    if not all(np.isfinite(part).all() for part in update):
        raise ValueError(
            f"{aggregator!r} decodes no finite update from these messages alone. Try the attack "
            "under an aggregator that can, such as wb.aggregators.mean()."
        )
    return update


def _floats(tree: Tree) -> list[np.ndarray]:
    return [np.asarray(leaf, "float64") for leaf in trees.leaves(tree)]


def _batches(work: "ClientReplay", senders: list[Participant]) -> list[np.ndarray]:
    """The steps as the public settings give them, with rows numbered as they first come.

    The shuffles are private, so every epoch is taken to be like the first. In a sum, the clients'
    steps are taken together.
    """
    executor, batching = work.within.executor, work.within.run_replay.experiment.batching
    steps, first = dict[int, list[np.ndarray]](), 0
    for sender in senders:
        args = executor.source.load([sender], device=executor.devices[0])[1]
        size = int(args.num_examples[0])
        width, count = (
            (batching.batch_size or size, int(args.steps[0])) if work.trains else (size, 1)
        )
        epoch = np.split(first + np.arange(size), range(width, size, width))
        for step in range(work.steps if work.trains and len(senders) == 1 else count):
            steps.setdefault(step, []).append(rows := epoch[step % len(epoch)])
            first = max(first, rows[-1] + 1)
    return [np.concatenate(each) for each in steps.values()]


def _rate(within: "RoundReplay") -> float:
    """The clients' learning rate at their first step. If there is none, steps count as tiny."""
    name = within.setup.client_optimizer
    state: Any = within.broadcast.state[name] if name else {}
    known = {**state, **within.setup.algorithm.optimizers[name].get_hparams(state)} if name else {}
    return float(known.get("learning_rate", 0)) or 1e-4


def _truth(work: "ClientReplay", senders: set[Any]) -> Truth:
    batches = [work.batch(i) for i in range(work.steps)]
    x, y = (trees.map(lambda *a: np.concatenate(a), *(b[i] for b in batches)) for i in range(2))
    if not len(rows := flattened(x)):
        raise ValueError(
            f"Client {work.participant.id!r} drew only empty Poisson batches in that round, so it "
            "sent nothing but noise. Choose another client or round, or a larger batch_size."
        )
    once = np.sort(np.unique(rows, axis=0, return_index=True)[1])
    data = work.within.run_replay.experiment.data
    others = [client for client in data.client_ids if client not in senders]
    some = others[:: max(1, len(others) // _OTHER_CLIENTS)][:_OTHER_CLIENTS]
    parts = [flattened(trees.map(lambda a: a[:_ROWS_OF_EACH], data[c][0])) for c in some]
    strangers = np.vstack([rows[:0], *(p for p in parts if p.shape[1] == rows.shape[1])])
    if not len(strangers):  # Everybody is in the sum, but this client may have rows that are not.
        own, used = flattened(data[work.participant.id][0]), {row.tobytes() for row in rows}
        strangers = own[[row.tobytes() not in used for row in own.astype(rows.dtype)]]
    x, y = trees.map(lambda a: a[once], (x, y))
    return Truth(x, y, strangers[: _OTHER_CLIENTS * _ROWS_OF_EACH], data.feature_names)


def _name(stage: AggregationFactory) -> str:
    name = re.sub("^(Unw|W)eighted", "", type(stage).__name__)
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
