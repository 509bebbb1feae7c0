"""DP-SGD against NumPy and against Keras row by row, and its epsilons against dp-accounting."""

import dp_accounting as dp
import keras
import numpy as np
import numpy_network as net
import pytest
from keras import layers
from numpy_network import DATA, LR, START, assert_close
from problems import LOOPS, classifier, examples, flat, sgd
from scipy import special

import workbench as wb
from workbench.backend import engine
from workbench.backend.quantiles import normal_quantiles
from workbench.loops import poisson
from workbench.loops.sources import Participant
from workbench.model import row_gradients

fed_avg = wb.algorithms.build_weighted_fed_avg


@pytest.fixture(scope="module")
def process():
    return fed_avg(net.network, sgd(LR), client_privacy=wb.dp_sgd(1.0, 0.7))


def train(process, z, clip=0.7, **options):
    hparams = {"client_noise_multiplier": z, "client_clip": clip}
    return net.train(process, hparams=hparams, **options)


def test_agrees_with_numpy_on_the_batches_that_it_drew(process):
    run = train(process, 0, rounds=1, batch_size=2, epochs=3, sampler=lambda *_: ["c"])
    replay, w = run.replay(1, "c"), START
    for x, y in replay.batches:
        rows = (net.gradient(w, (x[i : i + 1], y[i : i + 1])) for i in range(len(y)))
        w = w - LR * sum(net.clipped(g, 0.7) for g in rows) / 2
    assert_close(flat(run.weights), w)
    sizes = [len(y) for _, y in replay.batches]
    assert len(sizes) == 15 and min(sizes) == 0 and max(sizes) > 2
    assert run.clients.num_examples.item() == sum(sizes)
    assert np.isnan(replay.losses.to_numpy()).tolist() == [not size for size in sizes]


@pytest.mark.parametrize("loop", [name for name in LOOPS if name in ("python", "reduce")])
def test_other_loops_draw_the_same_batches_and_noise(process, loop):
    other = fed_avg(net.network, sgd(LR), client_privacy=process.setup.client_privacy, loop=loop)
    assert_close(*(flat(train(one, 1.0, rounds=1).weights) for one in (process, other)))


def test_without_noise_and_clip_whole_batches_are_plain_descent(process):
    rows = examples(200)  # More than one chunk.
    run = train(process, 0, 1e9, data={"a": rows}, sampler=None, rounds=2, batch_size=None)
    w = START - LR * net.gradient(START, rows)
    assert_close(flat(run.weights), w - LR * net.gradient(w, rows))
    assert run.history.epsilon.tolist() == [np.inf] * 2


def test_the_noise_has_its_size_in_each_step_and_for_each_client(process):
    def noise(seed):
        options = {"rounds": 1, "local_steps": 4, "seed": seed, "sampler": lambda *_: ["b", "c"]}
        return START - flat(train(process, 1e4, 1e-4, **options).weights)

    draws = np.concatenate([noise(seed) for seed in range(40)])
    expected = LR / 4 * np.sqrt(4) * np.hypot(7, 10) / 17  # Four steps, in a mean of two clients.
    assert draws.std() == pytest.approx(expected, rel=0.05) and abs(draws.mean()) < expected / 10


def test_every_possible_draw_of_noise_is_the_normal_quantile():
    u = (np.arange(2**23) + 0.5) / 2**23
    found = engine.compiled(normal_quantiles, xla=True)(u.astype("float32"))
    np.testing.assert_allclose(found, special.ndtri(u), rtol=2e-6)


def test_each_row_is_drawn_by_itself_with_its_rate():
    who = [Participant(i, wb.keys.derive(0, "test", i)) for i in range(2)]
    given = np.array([[0, 20], [20, 0], [5, 1], [4000, 0]])
    chunks, firsts, counts = poisson.drawn(who, 4, *given)
    taken = np.zeros((4000, 20))
    for step, (first, count) in enumerate(zip(firsts, counts, strict=True)):
        np.add.at(taken[step], chunks[first:].ravel()[:count], 1)
    assert taken.max() == 1
    np.testing.assert_allclose(taken.mean(0), 0.25, atol=0.025)
    np.testing.assert_allclose(np.corrcoef(taken.T), np.eye(20), atol=0.06)
    assert counts.var() == pytest.approx(20 * 0.25 * 0.75, rel=0.1)


def images():
    return classifier(
        layers.Dense(50, kernel_regularizer=keras.regularizers.L2(0.1)),
        layers.Reshape((5, 5, 2)),
        layers.Conv2D(4, (3, 2), strides=(2, 1), padding="same", activation="tanh"),
        layers.GroupNormalization(2),
        layers.Conv2D(3, 2, strides=2, use_bias=False),
        layers.Dense(2),
        layers.Flatten(),
        Mixing(),
        layers.LayerNormalization(center=False),
    )


class Mixing(keras.Layer):
    """In a batch it would let one row change the others' gradients."""

    def call(self, x):
        return x + keras.ops.mean(x, 0)


def own_layer():
    dense = layers.Dense(5, kernel_regularizer="l2")

    class Tied(keras.Layer):
        def call(self, x):
            return x @ keras.ops.transpose(dense.kernel)

    return classifier(dense, Mixing(), Tied())


@pytest.mark.parametrize(("model_fn", "at_once"), [(images, True), (own_layer, False)])
def test_clips_each_rows_gradient_as_keras_gives_it(model_fn, at_once, monkeypatch):
    found, of_batch = [], row_gradients.of_batch
    monkeypatch.setattr(
        row_gradients, "of_batch", lambda *a: found.append(of_batch(*a)) or found[-1]
    )
    (x, y), weights = examples(4), np.float32([1, 2, 0.01, 1])
    process = fed_avg(model_fn, sgd(1.0), client_privacy=wb.dp_sgd(0.0, 0.5), loop="while")
    data = wb.data.from_clients({0: (x, y, weights)})
    start, run = (
        wb.train(process, data, rounds=n, batch_size=None, progress=False) for n in (0, 1)
    )
    model, before = start.model(), flat(start.weights)
    model.compile(keras.optimizers.SGD(1.0), model.loss, jit_compile=False)

    def gradient(i, weight):
        start.weights.assign_weights_to(model)
        model.train_on_batch(x[i : i + 1], y[i : i + 1], np.float32([weight]))
        return before - net.vector(model)

    penalty = gradient(0, 0)
    rows = [gradient(i, weight) - penalty for i, weight in enumerate(weights)]
    assert min(map(np.linalg.norm, rows)) < 0.5 < max(map(np.linalg.norm, rows))
    mean = np.mean([net.clipped(g, 0.5) for g in rows], 0)
    assert_close(before - flat(run.weights), mean + penalty)
    assert bool(found[0]) == at_once


def direct(*parts):
    accountant = dp.rdp.RdpAccountant()
    for rate, z, steps in parts:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(z)), steps)
    return pytest.approx(accountant.get_epsilon(1e-5), rel=1e-5)


def test_each_client_spends_by_its_own_rate_steps_and_noise(process, tmp_path):
    def louder(run):
        if run.rounds == 2:
            run.state = process.set_hparams(run.state, {"client_noise_multiplier": 3.0})

    options = {"callbacks": [louder], "checkpoint_dir": tmp_path}
    train(process, 2.0, rounds=3, **options)
    run = train(process, 2.0, **options)
    spent = run.clients.groupby("client").epsilon.last()
    assert spent["a"] == direct((1, 2, 1), (1, 3, 1))  # Its three rows are all in each batch.
    assert spent["b"] == direct((4 / 7, 2, 4), (4 / 7, 3, 2))
    assert spent["c"] == direct((4 / 10, 2, 3), (4 / 10, 3, 3))
    assert run.history.epsilon.iloc[-1] == spent.max()
    assert run.history.client_noise_multiplier.tolist() == [2, 2, 3, 3]
    assert run.privacy == {"delta": 1e-5, "adjacency": "add or remove one example"}
    assert run.fingerprint == train(process, 2.0, callbacks=[louder]).fingerprint
    loaded = wb.load_run(tmp_path, net.network, wb.data.from_clients(DATA))
    assert loaded._setup.client_privacy == process.setup.client_privacy


def test_a_straggler_pays_for_its_steps_and_one_who_drops_out_for_none(process):
    failures = wb.Failures(drop_out=0.3, straggle=0.6)
    rows = train(process, 2.0, rounds=1, sampler=None, epochs=2, failures=failures, seed=1).clients
    assert {"dropped", "straggler"} <= {*rows.status}
    for row in rows.itertuples():
        n = len(DATA[row.client][1])
        steps = -(-n // 4) * {"dropped": 0, "straggler": 1, "ok": 2}[row.status]
        assert row.epsilon == (direct((min(1, 4 / n), 2, steps)) if steps else 0)


def test_refuses_what_its_epsilon_would_not_cover(process):
    private = {"client_privacy": wb.dp_sgd(1.0), "loop": "python"}
    for batch_norm in "average", "local":
        with pytest.raises(ValueError, match=r"batch normalisation.*GroupNormalization"):
            fed_avg(
                lambda: classifier(net.normalisation()), sgd(LR), batch_norm=batch_norm, **private
            )
    for name, cause in [
        ("ditto", "several passes"),
        ("fed_sam", "second gradient"),
        ("fed_lc", "without noise"),
    ]:
        build = getattr(wb.algorithms, f"build_{name}")
        with pytest.raises(ValueError, match=cause):
            net.train(build(net.network, sgd(LR), **private), rounds=1)

    class Twice(type(process.setup.algorithm)):
        slots = ("model", "early")

        def client_prepare(self, client, x, state):
            return {"early": self.client_update(client, x, state).uploads["model"]}

    with pytest.raises(ValueError, match="trains in client_prepare"):
        net.train(wb.algorithms.build_process(Twice(sgd(LR), sgd(1.0)), net.network, **private))
    with pytest.raises(ValueError, match="Loss scaling"):
        net.train(fed_avg(net.network, wb.optimizers.scale_loss(sgd(LR)), **private), rounds=1)
    with pytest.raises(ValueError, match="reads the population"):
        net.train(process, sampler=wb.samplers.PowerOfChoice(2, 3))
    with pytest.raises(ValueError, match=r"needs wb.train"):
        process.next(process.initialize(), [[DATA["a"]]])
    with pytest.raises(ValueError, match="clip must be"):
        train(process, 1.0, 0)
