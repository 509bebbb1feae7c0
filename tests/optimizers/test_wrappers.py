"""Schedules, weight decay, clipping and loss scaling, and a user's optimizer inside them."""

import importlib
import math

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops, tree

from workbench import optimizers as opt

SGD = opt.build_sgdm(1.0)


def compiled(function):
    if keras.backend.backend() == "tensorflow":
        return importlib.import_module("tensorflow").function(function, autograph=False)
    return importlib.import_module("jax").jit(function)


def plain(nest):
    return tree.map_structure(lambda x: np.asarray(x).tolist(), nest)


def steps(optimizer, w, *gradients):
    state = optimizer.initialize(w)
    for g in gradients:
        state, w = optimizer.next(state, w, g)
    return plain((state, w))


def test_call_i_uses_the_schedule_at_i():
    seen = []

    def schedule(step):
        seen.append((ops.dtype(step), int(step)))
        return 10**step

    state, w = steps(opt.schedule_learning_rate(SGD, schedule), 0.0, 1.0, 2.0, 3.0)
    assert (w, state["learning_rate"]) == (-321, 1000)
    assert seen == [("int32", i) for i in range(4)]


def test_a_keras_schedule_is_a_schedule_fn():
    halving = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    assert steps(opt.schedule_learning_rate(SGD, halving), 0.0, 1.0, 1.0, 1.0)[1] == -1.75


@pytest.mark.parametrize(
    "schedule", [lambda i: 0.1 if i < 5 else 0.01, math.cos, lambda i: [0.1, 0.2][i]]
)
def test_a_schedule_that_cannot_be_traced_is_told_the_cure(schedule):
    optimizer = opt.schedule_learning_rate(SGD, schedule)
    with pytest.raises(TypeError, match=r"keras\.ops\.where"):
        compiled(optimizer.next)(optimizer.initialize(1.0), 1.0, 1.0)


def test_a_negative_rate_is_refused_only_when_it_would_be_used():
    optimizer = opt.schedule_learning_rate(SGD, lambda i: 1 - i)
    assert steps(optimizer, 0.0, 1.0, 1.0)[1] == -1
    with pytest.raises(ValueError, match="learning_rate from schedule_fn must be"):
        steps(optimizer, 0.0, 1.0, 1.0, 1.0)


@pytest.mark.parametrize("schedule", [0.1, lambda i: None, lambda i: ops.ones(2)])
def test_a_schedule_must_be_a_function_that_gives_one_number(schedule):
    with pytest.raises(TypeError, match="schedule_fn must be"):
        opt.schedule_learning_rate(SGD, schedule).initialize([])


@pytest.mark.parametrize("between", [lambda inner: inner, opt.scale_loss])
def test_scheduling_twice_fails_at_initialize(between):
    once = between(opt.schedule_learning_rate(SGD, lambda i: 0.1))
    twice = opt.schedule_learning_rate(once, lambda i: 0.2)
    with pytest.raises(KeyError, match="must have a learning rate"):
        twice.initialize(1.0)


@pytest.mark.parametrize(
    ("wrapper", "argument"),
    [
        (opt.schedule_learning_rate, abs),
        (opt.add_weight_decay, 1),
        (opt.clip_gradients, 1),
        (opt.scale_loss, 1),
    ],
)
def test_a_keras_optimizer_cannot_be_wrapped(wrapper, argument):
    with pytest.raises(TypeError, match=r"wb\.optimizers\.build_adam.*not a keras"):
        wrapper(keras.optimizers.SGD(), argument)


@pytest.mark.parametrize(
    ("wrapper", "name", "value"),
    [
        (opt.add_weight_decay, "weight_decay", -1),
        (opt.clip_gradients, "clip_norm", 0),
        (opt.clip_gradients, "clip_value", -1),
        (opt.scale_loss, "initial_scale", 0),
        (opt.scale_loss, "increment_period", 0),
        (opt.scale_loss, "increment_period", 1.5),
        (opt.scale_loss, "multiplier", 0.5),
    ],
)
def test_a_value_out_of_range_is_named(wrapper, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        wrapper(SGD, **{name: value})


def test_weight_decay_passes_through_momentum():
    # g = 1 + 4/2 = 3 and w = 1; then g = 1 + 1/2, a = 3/2 + 3/2 and w = -2.
    assert steps(opt.add_weight_decay(opt.build_sgdm(1, 0.5), 0.5), 4.0, 1.0, 1.0)[1] == -2


def test_two_weight_decays_keep_separate_names():
    optimizer = opt.add_weight_decay(opt.build_adamw(0.1, weight_decay=0.25), 0.5)
    state = optimizer.set_hparams(optimizer.initialize([]), {"outer_weight_decay": 0.75})
    hparams = plain(optimizer.get_hparams(state))
    assert (hparams["weight_decay"], hparams["outer_weight_decay"]) == (0.25, 0.75)


def test_the_outer_wrapper_acts_first():
    assert steps(opt.add_weight_decay(opt.clip_gradients(SGD, 1), 0.5), 4.0, 3.0)[1] == 3
    assert steps(opt.clip_gradients(opt.add_weight_decay(SGD, 0.5), 1), 4.0, 3.0)[1] == 1


@given(
    st.lists(st.integers(-9, 9), min_size=3, max_size=3), st.integers(-20, 30), st.floats(0.01, 100)
)
def test_clipping_keeps_the_direction_and_bounds_the_joint_norm(digits, power, bound):
    g = np.array(digits) * 10.0**power
    gradients = [np.float32(g[:2]), np.float32(g[2]), np.zeros(0, "float32")]
    _, w = steps(opt.clip_gradients(SGD, bound), [np.zeros_like(x) for x in gradients], gradients)
    np.testing.assert_allclose(np.hstack(w), -g * bound / max(bound, np.linalg.norm(g)), rtol=1e-5)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("how", ["clip_norm", "clip_value"])
def test_clipping_does_not_hide_a_gradient_that_is_not_finite(how, bad):
    assert not math.isfinite(steps(opt.clip_gradients(SGD, **{how: 1}), 0.0, bad)[1])


@pytest.mark.parametrize("bounds", [{}, {"clip_norm": 1, "clip_value": 1}])
def test_clipping_takes_one_bound(bounds):
    with pytest.raises(ValueError, match="exactly one"):
        opt.clip_gradients(SGD, **bounds)


def test_loss_scaling_with_slots():
    optimizer = opt.scale_loss(opt.build_sgdm(1, momentum=1), 2, 1, 4)
    w, g = np.float32([1, 2]), np.float32([1, 1])
    for count, expected, scale in [(1, [0, 1], 8), (2, [-2, -1], 32)]:
        state, stepped = steps(optimizer, w, *[g] * count)
        assert (stepped, optimizer.loss_scale(state)) == (expected, scale)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_bad_step_is_skipped_whole_and_lowers_the_scale(run, bad):
    optimizer = opt.scale_loss(opt.build_adam(0.1), 64, multiplier=4)
    state, w = optimizer.next(optimizer.initialize([1.0, 2.0]), [1.0, 2.0], [1.0, 1.0])
    after, same = run(optimizer.next)(state, w, [1.0, bad])
    assert plain(same) == plain(w)
    assert plain(after) == {**plain(state), "loss_scale": 16, "good_steps": 0, "skipped_steps": 1}


@given(st.lists(st.booleans(), max_size=8), st.integers(1, 3))
def test_scaling_equals_training_on_the_finite_steps_alone(finite, period):
    adam, scale, streak = opt.build_adam(0.1), 4, 0
    for good in finite:
        streak = streak + 1 if good else 0
        scale = max(scale / 2, 1) if not good else scale * 2 if streak % period == 0 else scale
    gradients = [float(i) if good else math.inf for i, good in enumerate(finite)]
    state, w = steps(opt.scale_loss(adam, 4, period), 1.0, *gradients)
    assert w == steps(adam, 1.0, *filter(math.isfinite, gradients))[1]
    assert (state["loss_scale"], state["skipped_steps"]) == (scale, finite.count(False))


def test_the_scale_never_overflows():
    assert steps(opt.scale_loss(SGD, 2.0**126, 1), 0.0, 1.0, 1.0)[0]["loss_scale"] == 2.0**127


def test_a_skipped_step_advances_only_a_schedule_outside():
    def schedule(inner):
        return opt.schedule_learning_rate(inner, lambda i: i + 1)

    assert steps(opt.scale_loss(schedule(SGD)), 0.0, math.nan, 1.0)[1] == -1
    assert steps(schedule(opt.scale_loss(SGD)), 0.0, math.nan, 1.0)[1] == -2


def test_scaling_twice_is_refused():
    with pytest.raises(ValueError, match="scale_loss once"):
        opt.scale_loss(opt.clip_gradients(opt.scale_loss(SGD), 1)).initialize([])


class SignSGD(opt.Optimizer):
    def initialize(self, specs):
        return {"learning_rate": ops.convert_to_tensor(0.5)}

    def next(self, state, weights, gradients):
        rate = state["learning_rate"]
        return state, tree.map_structure(lambda w, g: w - rate * ops.sign(g), weights, gradients)


def test_a_users_optimizer_needs_two_methods():
    own = SignSGD()
    state = own.set_hparams(own.initialize(1.0), {"learning_rate": 0.25})
    assert plain(own.get_hparams(state)) == {"learning_rate": 0.25}
    assert own.loss_scale(state) is None
    wrapped = opt.scale_loss(opt.schedule_learning_rate(own, lambda i: i + 1))
    assert steps(wrapped, 0.0, 9.0, math.nan, 9.0)[1] == -3


def test_a_users_optimizer_without_a_rate_cannot_be_wrapped():
    class Rateless(SignSGD):
        def initialize(self, specs):
            return {}

    assert Rateless().get_hparams({}) == {}
    with pytest.raises(KeyError, match="must have a learning rate"):
        opt.schedule_learning_rate(Rateless(), abs).initialize([])
