"""What importing the package settles, in processes of their own."""

import os
import subprocess
import sys
import types
import warnings

import keras
import numpy as np
import pytest

from workbench import startup

pytestmark = pytest.mark.skipif(not startup.has_avx2(), reason="oneDNN is left to TensorFlow here")
DEFAULT = "0" if startup.onednn_errs() else "1"
RECORDED = """
from workbench.backend.environment import environment
print(environment("CPU:0")["onednn"], os.environ["TF_ENABLE_ONEDNN_OPTS"], "jax" in sys.modules)
"""


def python(code, **variables):
    ours = ("TF_", "WORKBENCH_ARITHMETIC")
    plain = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    command = [sys.executable, "-c", f"import os, sys\n{code}"]
    return subprocess.run(command, env=plain | variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("variables", "switch"),
    [
        ({}, DEFAULT),
        ({"TF_ENABLE_ONEDNN_OPTS": "0"}, "0"),
        ({"WORKBENCH_ARITHMETIC": "1"}, "0" if startup.onednn_errs() else "None"),
    ],
)
def test_onednn_is_on_unless_the_user_has_chosen(variables, switch):
    done = python("import workbench; print(os.getenv('TF_ENABLE_ONEDNN_OPTS'))", **variables)
    assert done.stdout.split() == [switch]


@pytest.mark.parametrize(
    ("version", "flags", "errs"),
    [
        ("2.20.0", "avx2 avx512f", True),
        ("2.21.0", "avx2 avx512f", True),
        ("2.21.0", "avx2", False),
        ("2.22.0", "avx2 avx512f", False),
    ],
)
def test_onednn_is_off_where_it_errs_and_else_warned_of(version, flags, errs, monkeypatch):
    found = [types.SimpleNamespace(version=version)]
    monkeypatch.setattr(startup.importlib.metadata, "distributions", lambda name: found)
    monkeypatch.setattr(startup, "processor", lambda entry: flags)
    monkeypatch.setattr(startup, "os", types.SimpleNamespace(environ={}, name="nt"))
    monkeypatch.setattr(startup, "sys", types.SimpleNamespace(modules={}))
    startup.prepare()
    assert startup.os.environ[startup.ONEDNN] == ("0" if errs else "1")
    assert startup.onednn_helps() != errs
    with warnings.catch_warnings(record=True, action="always") as caught:
        startup.check_onednn(False)
        startup.check_onednn(True)
    assert ["wrong numbers" in str(w.message) for w in caught] == [True] * errs


def test_a_dense_layer_is_right_on_the_shape_at_which_onednn_errs():
    x, dense = np.random.default_rng(0).normal(size=(32, 1, 7, 16)), keras.layers.Dense(10)
    np.testing.assert_allclose(dense(x), x @ dense.get_weights()[0], atol=1e-5)


@pytest.mark.slow
def test_tensorflow_then_starts_and_compiles_in_silence_and_without_jax():
    compiles = "import tensorflow as tf; tf.function(tf.sin, jit_compile=True)(tf.ones(2))"
    done = python(f"import workbench, keras{RECORDED}{compiles}; import jax")
    assert (done.stdout.split(), done.stderr) == ([DEFAULT, DEFAULT, "False"], "")


@pytest.mark.slow
def test_likewise_if_the_user_turns_onednn_on_for_another_processor():
    code = """
from workbench import startup
sys.meta_path[:] = [x for x in sys.meta_path if not isinstance(x, startup._LeanImport)]
startup.has_avx2 = lambda: False
startup.prepare()
import tensorflow
"""
    done = python(code, TF_ENABLE_ONEDNN_OPTS="1")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_a_switch_that_comes_too_late_is_not_what_a_run_records():
    late = "import tensorflow; os.environ['TF_ENABLE_ONEDNN_OPTS'] = '1'"
    assert python(late + RECORDED, TF_ENABLE_ONEDNN_OPTS="0").stdout.split()[:2] == ["0", "0"]


def test_other_messages_are_passed_on(capfd):
    notice = (
        b"WARNING: before absl::InitializeLog()\nI0 port.cc] oneDNN custom operations are on.\n"
    )
    notice += b"I0 cudart_stub.cc:31] Could not find cuda drivers on your machine.\n"
    with pytest.raises(KeyError), startup._without_notice():
        os.write(2, b"before\n" + notice + b"after\n")
        raise KeyError
    assert capfd.readouterr().err == "before\nafter\n"


def test_an_unknown_arithmetic_is_refused():
    assert "must be 1 or 2" in python("import workbench", WORKBENCH_ARITHMETIC="old").stderr
