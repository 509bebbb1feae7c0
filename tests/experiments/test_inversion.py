"""`invert_gradient`: what it rebuilds, and that it has only what the server has."""

import dataclasses
import functools

import keras
import networkx as nx
import numpy as np
import pytest
from keras import layers
from problems import classifier, clients, examples, flat, sgd

import workbench as wb
from workbench.experiments.attacks import inversion_search
from workbench.experiments.attacks.inversion_evidence import flattened
from workbench.experiments.attacks.inversion_interception import intercept
from workbench.experiments.attacks.inversion_scores import Truth, matched
from workbench.forensics.client_replay import ClientReplay

invert, aggregators = wb.attacks.invert_gradient, wb.aggregators
MEAN, DATA = aggregators.mean(weighted=False), clients((3, 4))
RNG = np.random.default_rng(0)
PICTURES = wb.data.iid((RNG.random((8, 4, 4, 1), "float32"), np.arange(8) % 3), 2)


def relu_model():
    return classifier(layers.Dense(24, "relu"))


def sequential(shape, *body, loss=None):
    model = keras.Sequential([keras.Input(shape), *body])
    model.compile(loss=loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def convolutional():
    return sequential(
        (4, 4, 1), layers.Conv2D(8, 2, activation="tanh"), layers.Flatten(), layers.Dense(3)
    )


@functools.cache
def process(model_fn=relu_model, aggregator=MEAN, **options):
    options |= {"model_aggregator": aggregator, "loop": "python"}
    return wb.algorithms.build_unweighted_fed_avg(model_fn, sgd(0.1), **options)


def trained(process, data=DATA, **settings):
    defaults = {"rounds": 1, "batch_size": 1, "local_steps": 1, "progress": False}
    return wb.train(process, data, **defaults | settings)


def evidence(run, client=0, before_noise=False):
    return intercept(run.replay(run.rounds, client)._work, before_noise)[0]


def direction(update):
    return flat(update) / np.linalg.norm(flat(update))


def test_one_row_comes_back_exactly_with_its_label_also_after_several_steps():
    data = clients((1, 2))
    run = trained(process(), data.select([0]), rounds=2, local_steps=3)
    found = invert(run, 2, 0)
    np.testing.assert_allclose(found.guesses, data[0][0], atol=1e-4)
    assert found.rows.label.tolist() == found.rows.true_label.tolist() == data[0][1].tolist()
    assert repr(found) == (
        "Inversion (analytic) of the update of client 0, from 1 row in 3 steps: score 1.00 "
        "(chance unknown), 1 of 1 exact"
    )


def test_a_batch_gives_mixtures_and_a_unit_with_one_row_gives_that_row():
    run = trained(process(), batch_size=4)
    found, replay = invert(run, 1, 1), run.replay(1, 1)
    (x, y), (w, b, v, c) = replay.batches[0], replay.weights(0).trainable
    active = x @ w + b > 0
    odds = np.exp(np.maximum(x @ w + b, 0) @ v + c)
    errors = ((odds / odds.sum(1, keepdims=True) - np.eye(3)[y]) @ v.T * active)[:, active.any(0)]
    mixtures = (errors / errors.sum(0)).T @ x
    np.testing.assert_allclose(np.sort(found.guesses, 0), np.sort(mixtures, 0), 1e-2, 1e-3)
    alone = active[:, active.sum(0) == 1].any(1)
    assert alone.any() and found.rows.exact[alone].all()
    assert (found.rows.label == y)[alone].all()
    np.testing.assert_array_equal(found.true, x)


def test_what_comes_before_the_dense_layer_is_undone():
    def model_fn():
        table, picture = keras.Input((2,), name="t"), keras.Input((2, 3), name="p")
        scaled = layers.Normalization(mean=[50, 0], variance=[100, 0.01])(table)
        turned = layers.Permute((2, 1))(layers.Rescaling(1 / 255, -1)(picture))
        joined = layers.Concatenate()([scaled, layers.Flatten()(turned)])
        model = keras.Model({"t": table, "p": picture}, layers.Dense(1, "sigmoid")(joined))
        model.compile(loss="binary_crossentropy")
        return model

    x = {"t": np.float32([[61, 0.2]]), "p": np.float32([[[0, 9, 255], [70, 31, 128]]])}
    found = invert(trained(process(model_fn), wb.data.from_clients({"a": (x, np.ones(1))})), 1, "a")
    assert found.method == "analytic" and found.rows.label.tolist() == [1]
    np.testing.assert_allclose(flattened(found.rebuilt), flattened(x), atol=0.01)
    assert found.plot().axes[0].get_title() == "Score 1.00"


def test_batch_normalisation_before_the_dense_layer_cannot_be_undone():
    run = trained(process(lambda: classifier(layers.BatchNormalization())), batch_size=3)
    with pytest.raises(ValueError, match="reads the inputs themselves"):
        invert(run, 1, 0, method="analytic")


@pytest.fixture(scope="module")
def on_pictures():
    return trained(
        process(convolutional, aggregators.clipping(MEAN, 1e-3)), PICTURES, local_steps=2
    )


def test_the_mismatch_is_0_at_the_truth_and_not_with_the_steps_swapped(on_pictures):
    seen, batches = evidence(on_pictures), on_pictures.replay(1, 0).batches
    x, y = (np.concatenate(part) for part in zip(*batches, strict=True))
    known, truth = inversion_search.Known.of(seen), (flattened(x), 50 * np.eye(3, dtype="f")[y])
    right, swapped = (
        inversion_search._compiled(seen.model)(known, inversion_search.Unknowns(*guess))[1]
        for guess in (truth, [part[::-1] for part in truth])
    )
    assert right < 1e-9 and swapped > 1e-4


def test_optimisation_sees_through_convolutions_steps_and_clipping(on_pictures):
    found = invert(on_pictures, 1, 0, bounds=(0, 1))
    assert (found.method, found.seen[-14:]) == ("optimization", "after clipping")
    assert found.mismatch < 1e-6 and found.chance < 0.5
    np.testing.assert_allclose(found.rebuilt, found.true, atol=0.01)
    assert found.rows.label.tolist() == found.rows.true_label.tolist()
    (ax,) = found.plot(1).axes
    assert len(ax.images) == 2 and "the best 1 of 2 rows" in ax.get_title()
    np.testing.assert_allclose(*(image.get_array() for image in ax.images), atol=0.02)


def test_a_regression_with_a_penalty_is_optimised_since_division_would_be_wrong():
    def model_fn():
        first = layers.Dense(6, "tanh", kernel_regularizer=keras.regularizers.L2(0.1))
        return sequential((4,), first, layers.Dense(1), loss="mse")

    run = trained(process(model_fn))
    found = invert(run, 1, 0)
    assert found.method == "optimization" and list(found.rows) == ["similarity", "exact"]
    assert found.rows.exact.all() and not invert(run, 1, 0, method="analytic").rows.exact.any()


def test_the_guesses_depend_on_the_seed_and_on_no_true_row(on_pictures, monkeypatch):
    def attacks():
        return invert(on_pictures, 1, 0, iterations=3, starts=2), invert(run, 1, 0)

    run = trained(process(), batch_size=3)
    before, batch = attacks(), ClientReplay.batch
    other_seed = invert(on_pictures, 1, 0, iterations=3, starts=2, seed=1)
    assert not np.array_equal(before[0].guesses, other_seed.guesses)
    monkeypatch.setattr(ClientReplay, "batch", lambda *a: (1 - batch(*a)[0], 0 * batch(*a)[1]))
    monkeypatch.delattr(ClientReplay, "masks")
    for honest, misled in zip(before, attacks(), strict=True):
        np.testing.assert_array_equal(honest.guesses, misled.guesses)
        assert honest.score != misled.score and honest.mismatch == misled.mismatch


def test_dropout_masks_stay_with_the_client():
    run = trained(process(lambda: classifier(layers.Dropout(0.5))))
    found, replay = invert(run, 1, 0), run.replay(1, 0)
    (kept,) = replay.masks[0].values()
    assert 0 < kept.mean() < 1 and not found.rows.exact.any()
    np.testing.assert_allclose(found.guesses, 2 * kept * found.true, atol=1e-4)


def test_it_sees_the_message_after_compression_with_the_bits_that_the_run_used():
    run = trained(process(aggregator=aggregators.quantization(MEAN, 8)), hparams={"bits": 1})
    assert max(len(np.unique(part)) for part in evidence(run).update) == 2


def test_a_robust_rule_gets_each_update_and_an_attackers_as_it_was_forged():
    run = trained(process(aggregator=aggregators.median()), attack=wb.attacks.inner_product([1]))
    for client in 0, 1:
        sent = flat(list(run.replay(1, client).update.values()))
        np.testing.assert_allclose(flat(evidence(run, client).update), sent, atol=1e-7)


@pytest.mark.filterwarnings("error:Mixing needs")
def test_what_the_server_does_after_mixing_hides_nothing_from_it():
    on_server = aggregators.nearest_neighbor_mixing(aggregators.clipping(aggregators.mean(), 1e-3))
    options = {"model_aggregator": aggregators.zeroing(on_server), "loop": "python"}
    weighted = wb.algorithms.build_weighted_fed_avg(relu_model, sgd(0.1), **options)
    run = trained(weighted, clients((3, 4, 2)))
    seen, sent = evidence(run), flat(list(run.replay(1, 0).update.values()))
    assert np.linalg.norm(sent) > 1e-2
    np.testing.assert_allclose(flat(seen.update), sent, atol=1e-7)
    assert seen.words.endswith("in 1 step, after zeroing")


def test_a_secure_sum_shows_the_total_and_not_whose_rows_are_whose():
    secure = process(aggregator=aggregators.secure_sum(MEAN, 1.0))
    rows = [examples(3, 0), examples(3, 2)]
    runs = [
        trained(secure, wb.data.from_clients(dict(enumerate(order))), batch_size=3)
        for order in (rows, rows[::-1])
    ]
    start = runs[0].replay(1, 0).weights(0)
    np.testing.assert_allclose(
        flat(evidence(runs[0]).update), flat(start) - flat(runs[0].weights), atol=1e-6
    )
    first, swapped = (invert(run, 1, 0) for run in runs)
    assert first.seen == "the secure sum of the updates of 2 clients, from 6 rows in 1 step"
    np.testing.assert_allclose(first.guesses, swapped.guesses, 1e-2, 1e-2)
    assert not np.allclose(first.true, swapped.true)


def test_a_private_aggregator_shows_its_noisy_result_unless_one_looks_inside():
    private = process(aggregator=aggregators.dp_aggregator(0.1, 2, clip=0.01))
    run = trained(private, hparams={"noise_multiplier": 4.0})
    replay = run.replay(1, 0)
    step = flat(replay.weights(0)) - flat(run.weights)
    outside, inside = evidence(run), evidence(run, before_noise=True)
    np.testing.assert_allclose(flat(outside.update), step, atol=1e-6)
    np.testing.assert_allclose(
        direction(inside.update), direction([*replay.update.values()]), atol=1e-5
    )
    assert "before its noise" in inside.words and "noisy aggregate" in outside.words
    assert invert(run, 1, 0, before_noise=True).rows.exact.all()


def test_the_size_of_a_poisson_batch_stays_with_the_client():
    run = trained(process(client_privacy=wb.dp_sgd(0.0, 0.1)), clients([6] * 3))
    sizes = run.clients.set_index("client").num_examples
    assert sizes.min() == 0 and sizes.max() > 1
    found = invert(run, 1, sizes.idxmax())
    assert (len(found.guesses), len(found.true)) == (1, sizes.max())
    assert found.seen.endswith("from about 1 row in 1 step, after DP-SGD")
    with pytest.raises(ValueError, match="only empty Poisson batches"):
        invert(run, 1, sizes.idxmin())


def test_the_steps_are_those_of_the_public_settings():
    seen = evidence(
        trained(process(), batch_size=3, local_steps=3, hparams={"client_learning_rate": 0.5}), 1
    )
    assert [rows.tolist() for rows in seen.batches] == [[0, 1, 2], [3], [0, 1, 2]]
    assert (seen.num_rows, seen.rate) == (4, 0.5)
    merged = inversion_search.Known.of(seen._replace(batches=[np.array([i % 4]) for i in range(9)]))
    assert [float(rate) for _, rate in merged.steps] == [1.0] + [0.5] * 7
    seen = evidence(trained(wb.algorithms.build_fed_sgd(classifier, loop="python")), 1)
    assert [rows.tolist() for rows in seen.batches] == [[0, 1, 2, 3]]


def test_scores_by_hand():
    # The mean row is (1, 100), and the columns span 2 and 200.
    true, strangers = np.array([[2.0, 100], [1, 200]]), np.array([[0.0, 100], [1, 0]])
    found = matched(np.array([[2.0, 200], [2, 100]]), Truth(true, None, strangers, ()))
    assert found.guess.tolist() == [1, 0] and found.exact.tolist() == [True, False]
    assert found.similarity == pytest.approx([1, 0.5**0.5])
    assert found.chance == pytest.approx((-(0.5**0.5) + 0) / 2)


def test_a_tables_plot_names_its_columns_as_text():
    names = ["$a$", "b", "c", "d"]
    data = wb.data.FederatedData(DATA.client_ids, DATA.__getitem__, feature_names=names)
    found = invert(trained(process(), data), 1, 0)
    (ax,) = found.plot().axes
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"\$a\$", *"bcd"]
    np.testing.assert_allclose(*(line.get_xydata() for line in ax.lines), atol=1e-3)
    assert len(found.plot(shape=(2, 2)).axes[0].images) == 2
    with pytest.raises(ValueError, match="for the 4 numbers"):
        found.plot(shape=(3, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "dlg"}, "method must be one of"),
        ({"before_noise": True}, "this run has none"),
        ({"bounds": 1}, "two numbers"),
        ({"bounds": (1, 0)}, "lower of the bounds"),
        ({"starts": 0}, "starts must be"),
    ],
)
def test_bad_options(on_pictures, options, message):
    with pytest.raises(ValueError, match=message):
        invert(on_pictures, 1, 0, **options)


@dataclasses.dataclass(frozen=True)
class Elsewhere(wb.algorithms.Algorithm):
    client_optimizer: wb.optimizers.Optimizer
    server_optimizer: wb.optimizers.Optimizer

    def client_update(self, client, x, state):
        start = wb.trees.scale(x, 0.5)
        work = client.train(start, self.client_optimizer, state["client_optimizer"])
        return wb.algorithms.ClientResult(
            work, {self.slots[0]: wb.trees.subtract(start, work.weights)}
        )


class NoWeights(Elsewhere):
    slots = ("notes",)


def own(kind):
    return wb.algorithms.build_process(kind(sgd(0.1), sgd(1.0)), classifier, loop="python")


def with_tokens():
    body = layers.Embedding(5, 2), layers.Flatten(), layers.Dense(3)
    data = wb.data.from_clients({0: (np.array([[1, 4]]), np.array([0]))})
    return trained(process(lambda: sequential((2,), *body)), data)


def gossiping():
    graph = nx.path_graph(2)
    return trained(wb.algorithms.build_gossip(classifier, sgd(0.1), graph=graph, loop="python"))


def without_slopes():
    return trained(process(lambda: classifier(layers.Lambda(keras.ops.stop_gradient))))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (gossiping, "Gossip has no server"),
        (lambda: trained(own(NoWeights)), "NoWeights sends no update"),
        (lambda: trained(own(Elsewhere)), "does not train from the server's one model"),
        (with_tokens, "reads text, tokens"),
        (without_slopes, "needs the second derivatives"),
        (lambda: trained(process(), clients([65]), batch_size=None), "at most 64 rows"),
    ],
)
def test_what_cannot_be_attacked(run, message):
    with pytest.raises(ValueError, match=message):
        invert(run(), 1, 0, method="optimization")
