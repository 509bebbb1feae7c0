"""Each rule against outside references and numbers worked on paper."""

import collections
import json
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from workbench import optimizers as opt

TFF = json.loads((Path(__file__).parents[1] / "tff-0.87.json").read_text())["optimizers"]
needs_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="needs the TensorFlow back end"
)


def path(optimizer, w, gradients):
    state, visited = optimizer.initialize(w), []
    for g in gradients:
        state, w = optimizer.next(state, w, g)
        visited.append(w)
    return visited


def arrays(nested):
    return [np.float32(values) for values in nested]


@pytest.mark.parametrize("case", TFF["cases"], ids=lambda case: case["build"])
def test_matches_tensorflow_federated(case):
    optimizer = getattr(opt, case["build"])(**case["kwargs"])
    visited = path(optimizer, arrays(TFF["weights"]), map(arrays, TFF["gradients"]))
    for weights, expected in zip(visited, case["weights_after_step"], strict=True):
        for ours, theirs in zip(weights, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        (opt.build_adam(0.05), "Adam", {}),
        (opt.build_adamw(0.05), "AdamW", {}),
        (opt.build_adagrad(0.05), "Adagrad", {}),
        (opt.build_adafactor(0.05), "Adafactor", {}),
        (opt.build_sgdm(0.05, 0.9, True), "SGD", {"momentum": 0.9, "nesterov": True}),
        (opt.clip_gradients(opt.build_adam(0.05), 0.5), "Adam", {"global_clipnorm": 0.5}),
        (opt.clip_gradients(opt.build_sgdm(0.05), clip_value=0.5), "SGD", {"clipvalue": 0.5}),
    ],
)
def test_matches_keras_over_ten_random_steps(ours, name, options):
    rng = np.random.default_rng(0)
    start, *gradients = [arrays(rng.normal(size=s) for s in [(2, 3, 4), (3,)]) for _ in range(11)]
    variables = [keras.Variable(w) for w in start]
    theirs = getattr(keras.optimizers, name)(0.05, **options)
    for weights, gradient in zip(path(ours, start, gradients), gradients, strict=True):
        theirs.apply([ops.convert_to_tensor(g) for g in gradient], variables)
        for w, variable in zip(weights, variables, strict=True):
            np.testing.assert_allclose(w, variable.numpy(), rtol=0, atol=1e-5)


ADAM_KEYS = {"beta_1", "beta_2", "epsilon", "step", "accumulator", "preconditioner"}


@pytest.mark.parametrize(
    ("optimizer", "keys"),
    [
        (opt.build_sgdm(), set()),
        (opt.build_sgdm(momentum=0.0), set()),
        (opt.build_sgdm(momentum=0.9), {"momentum", "accumulator"}),
        (opt.build_adagrad(0.1), {"epsilon", "preconditioner"}),
        (opt.build_adam(0.1), ADAM_KEYS),
        (opt.build_adamw(0.1), {*ADAM_KEYS, "weight_decay"}),
        (opt.build_rmsprop(0.1), {"decay", "epsilon", "preconditioner"}),
        (opt.build_yogi(0.1), ADAM_KEYS),
    ],
)
def test_state_keys(optimizer, keys):
    assert optimizer.initialize(keras.KerasTensor((2,))).keys() == {"learning_rate", *keys}


def test_adam_steps_by_its_rate_under_a_steady_gradient():
    visited = path(opt.build_adam(0.1, epsilon=0), 1.0, [2.0] * 4)
    np.testing.assert_allclose(visited, [0.9, 0.8, 0.7, 0.6], atol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "v"),
    [
        (opt.build_fed_adagrad(0.1, 0.5, tau=1), [16, 17]),
        (opt.build_fed_adam(0.1, 0.5, 0.75, 1), [4, 3.25]),
        (opt.build_fed_yogi(0.1, 0.5, 0.75, 1), [4, 3.75]),
        (opt.build_fed_adam(0.1, 0.5, 0.75, 1, initial_preconditioner_value=8), [10, 7.75]),
    ],
)
def test_reddis_forms_have_no_bias_correction(optimizer, v):
    m = np.array([2, 1.5])  # From the gradients 4 and 1.
    expected = -np.cumsum(0.1 * m / (np.sqrt(v) + 1))
    np.testing.assert_allclose(path(optimizer, 0.0, [4.0, 1.0]), expected, rtol=1e-6)


@pytest.mark.parametrize(("relative_step", "expected"), [(True, 0), (False, -2)])
def test_adafactor_caps_a_relative_rate(relative_step, expected):
    (w,) = path(opt.build_adafactor(2, relative_step=relative_step), 2.0, [5.0])
    assert float(w) == pytest.approx(expected, abs=1e-6)


def test_adafactor_stores_a_row_and_a_column():
    state = opt.build_adafactor(0.1).initialize(keras.KerasTensor((100, 30)))
    assert (state["rows"].shape, state["columns"].shape) == ((100, 1), (1, 30))


@given(
    st.sampled_from([opt.build_adam, opt.build_rmsprop, opt.build_adamw]),
    st.lists(st.floats(0.1, 10) | st.floats(-10, -0.1), min_size=1, max_size=4),
    st.integers(-10, 10),
)
def test_adaptive_rules_ignore_the_scale_of_the_loss(build, gradients, power):
    optimizer, scaled = build(0.1, epsilon=0), [g * 2.0**power for g in gradients]
    np.testing.assert_allclose(
        path(optimizer, 1.0, scaled), path(optimizer, 1.0, gradients), atol=1e-6
    )


def test_slots_follow_keys_and_not_their_order():
    optimizer, ordered = opt.build_sgdm(1, 0.5), collections.OrderedDict(b=0.0, a=0.0)
    state, w = optimizer.next(
        optimizer.initialize(ordered), {"a": 0.0, "b": 0.0}, collections.OrderedDict(b=2.0, a=4.0)
    )
    assert [float(a) for a in state["accumulator"].values()] == [2, 4]
    assert (float(w["a"]), float(w["b"])) == (-4, -2)


@needs_tensorflow
def test_float64_weights_get_float64_arithmetic():
    assert float(path(opt.build_sgdm(0.1), np.float64(1), [np.float64(1 / 3)])[0]) == 1 - 0.1 * (
        1 / 3
    )
    adam = opt.clip_gradients(opt.build_adam(0.1, epsilon=0), 1)
    np.testing.assert_allclose(path(adam, np.float64(1), [2.0] * 2), [0.9, 0.8], rtol=1e-12)


@needs_tensorflow
def test_plain_sgd_is_two_ops_and_a_new_rate_does_not_retrace():
    import tensorflow as tf

    sgd, w = opt.build_sgdm(0.5), tf.ones(3)
    state, step = sgd.initialize(w), tf.function(sgd.next, autograph=False)
    graph = step.get_concrete_function(state, w, w).graph
    kinds = [op.type for op in graph.get_operations()]
    assert [kind for kind in kinds if kind not in ("Placeholder", "Identity")] == ["Mul", "Sub"]
    assert float(step(sgd.set_hparams(state, {"learning_rate": 2}), w, w)[1][0]) == -1
    assert step.experimental_get_tracing_count() == 1


@pytest.mark.parametrize(
    ("build", "name", "value"),
    [
        (opt.build_sgdm, "learning_rate", -0.1),
        (opt.build_sgdm, "learning_rate", float("nan")),
        (opt.build_sgdm, "learning_rate", 1e39),
        (opt.build_sgdm, "momentum", 1.1),
        (opt.build_sgdm, "momentum", -0.1),
        (opt.build_adagrad, "epsilon", -1),
        (opt.build_adagrad, "initial_preconditioner_value", -1),
        (opt.build_adam, "beta_1", 1),
        (opt.build_adam, "beta_2", -0.1),
        (opt.build_adam, "beta_2", 1 - 1e-9),  # 1 in float32, where Adam would stand still.
        (opt.build_adamw, "weight_decay", -1),
        (opt.build_rmsprop, "decay", 1.5),
        (opt.build_yogi, "initial_preconditioner_value", -1),
        (opt.build_adafactor, "beta_2_decay", 0.8),
        (opt.build_adafactor, "epsilon_1", -1),
        (opt.build_adafactor, "epsilon_2", -1),
        (opt.build_adafactor, "clip_threshold", 0),
        (opt.build_fed_adagrad, "tau", -1),
        (opt.build_fed_adam, "beta_2", 1),
        (opt.build_fed_yogi, "beta_1", 2),
    ],
)
def test_a_value_out_of_range_is_named(build, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be") as from_builder:
        build(**{"learning_rate": 0.1, name: value})
    if not name.startswith("initial_"):
        optimizer = build(**{"learning_rate": 0.1, name: -0.5 if name == "beta_2_decay" else 0.5})
        with pytest.raises(ValueError) as from_setter:
            optimizer.set_hparams(optimizer.initialize([]), {name: value})
        assert str(from_setter.value) == str(from_builder.value)


@pytest.mark.parametrize("rate", ["0.1", None, True, [0.1], np.ones(2), np.str_("0.1")])
def test_a_rate_must_be_a_number(rate):
    with pytest.raises(TypeError, match="learning_rate must be one number"):
        opt.build_sgdm(rate)


def test_a_function_for_a_rate_points_to_schedules():
    with pytest.raises(TypeError, match="schedule_learning_rate"):
        opt.build_adam(lambda step: 0.1)


def test_nesterov_needs_momentum():
    with pytest.raises(ValueError, match="needs a momentum"):
        opt.build_sgdm(0.1, nesterov=True)


def test_settings_become_python_numbers():
    assert repr(opt.build_sgdm(np.float32(0.5))) == "SGD(learning_rate=0.5)"
    assert opt.build_sgdm(ops.convert_to_tensor(0.5)) == opt.build_sgdm(0.5)
