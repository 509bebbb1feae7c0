"""Imports the libraries and trains a round, in a second Python that may crash."""

import contextlib
import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import workbench as wb
from workbench import startup
from workbench.doctor.cures import (
    AFRESH,
    Finding,
    brief,
    cure_for,
    installed,
    reinstall,
)

_LIBRARIES = ("numpy", "pandas", "sklearn", "matplotlib", "ipywidgets")
_MARK, _PATIENCE = "workbench doctor> ", 600
_KILLED, _ILLEGAL_INSTRUCTION = (-9,), (-4, 0xC000001D)  # Exit codes, the last one of Windows.


def training() -> Iterator[Finding]:
    """Relays what `inside` finds in a second Python, or else how that ended."""
    backend, fault = _backend_to_try()
    yield from fault
    code = f"import sys; sys.path.append({str(Path(__file__).parents[2])!a}); "
    code += "from workbench.doctor import trial; trial.inside()"
    command, variables = [sys.executable, "-P", "-c", code], os.environ | {"KERAS_BACKEND": backend}
    try:
        done = subprocess.run(command, capture_output=True, env=variables, timeout=_PATIENCE)
        out, err, status = done.stdout, done.stderr, done.returncode
    except subprocess.TimeoutExpired as late:
        out, err, status = late.stdout or b"", late.stderr or b"", None
    step = {"doing": "starting Python", "cure": AFRESH}
    for line in out.decode(errors="replace").splitlines():
        if _MARK in line and isinstance(said := json.loads(line.partition(_MARK)[2]), list):
            yield Finding(*said)
        elif _MARK in line:
            step = said
    if step:
        how = f"gave no answer in {_PATIENCE} s" if status is None else f"ended with code {status}"
        last = "".join(err.decode(errors="replace").strip().splitlines()[-1:])[:200]
        cure = step["cure"]
        if status in _KILLED or status is None:
            cure = "Memory may have run out. Close other programs, and idle notebooks' kernels."
        elif status in _ILLEGAL_INSTRUCTION:
            cure = (
                "The processor lacks instructions that this library needs. On Apple silicon use a "
                "Python for arm64, and in a virtual machine turn AVX on. Otherwise use Colab."
            )
        yield Finding("crash", f"Python {how} while {step['doing']}. {last}".strip(), cure)


def _backend_to_try() -> tuple[str, list[Finding]]:
    """The back end to try, which is TensorFlow if the chosen one cannot work."""
    name, cure = os.environ.get("KERAS_BACKEND"), "Set KERAS_BACKEND to tensorflow."
    if not name:
        file = Path(os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras"), "keras.json")
        name, cure = "tensorflow", f'Set "backend" to "tensorflow" in {file}.'
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            name = str(json.loads(file.read_bytes())["backend"])
    if name == "tensorflow" or (name == "jax" and installed("jax")):
        return name, []
    why = "is not installed" if name == "jax" else "is neither tensorflow nor jax"
    return "tensorflow", [Finding("back end", f"Keras is set to {name!r}, which {why}", cure)]


def inside() -> None:
    """The second Python's work. It prints a step as a dict, a finding as a list, and {} to end."""

    def say(message: Any) -> None:
        print(_MARK + json.dumps(message), flush=True)

    def take(doing: str, cure: str, work: Callable[[], Any]) -> bool:
        say({"doing": doing, "cure": cure})
        try:
            for finding in work():
                say(finding)
        except Exception as error:
            is_import = doing.startswith("importing") or isinstance(error, ImportError)
            say(Finding(doing, brief(error), cure_for(error, cure) if is_import else cure))
            return False
        return True

    def load(name: str) -> bool:
        spec = importlib.util.find_spec(name)
        cure = reinstall(name, spec.origin if spec else None)
        return take(f"importing {name}", cure, lambda: importlib.import_module(name) and ())

    backend = os.environ["KERAS_BACKEND"]
    cure = (
        "Unset XLA_FLAGS and any TF_ or JAX_ variable of yours. With a GPU, update its driver, or "
        f"do without it: CUDA_VISIBLE_DEVICES=-1, or JAX_PLATFORMS=cpu. Failing that: {AFRESH}"
    )
    if all(map(load, _LIBRARIES[:2])):
        take("data folders", "Set XDG_CACHE_HOME to a folder of yours.", data_folders)
        loaded = [load(name) for name in _LIBRARIES[2:]]
        if load(backend) and load("keras") and take("devices", cure, devices) and loaded[0]:
            take("training", cure, one_round)
    say({})


def data_folders() -> Iterator[Finding]:
    from workbench.data.datasets.download import cache_folder, is_offline

    if given := os.environ.get("WORKBENCH_DATA"):
        try:
            names = sorted(p.name for p in Path(given).expanduser().iterdir() if p.is_dir())
            yield Finding("WORKBENCH_DATA", f"{given} holds {', '.join(names[:8]) or 'no folder'}")
        except OSError as error:
            cure = "Set WORKBENCH_DATA to a folder that you can read, or unset it."
            yield Finding("WORKBENCH_DATA", f"{given}: {error.strerror}", cure)
    else:
        yield Finding("WORKBENCH_DATA", "is not set, so data sets come from the cache")
    cache = cache_folder().absolute()
    if is_offline():
        yield Finding("data cache", f"{cache}, only read, since WORKBENCH_OFFLINE is set")
        return
    try:  # tempfile's own functions take a refusal on Windows for a name that is taken.
        nearest = next(p for p in (cache, *cache.parents) if os.path.lexists(p))
        probe = nearest / f".doctor-{os.getpid()}"
        probe.touch()
        probe.unlink()
        yield Finding("data cache", f"{cache} can be written")
    except OSError as error:
        cure = "Set XDG_CACHE_HOME to a folder that you can write to."
        yield Finding("data cache", f"{cache} cannot be written: {error.strerror}", cure)


def devices() -> Iterator[Finding]:
    from workbench.backend import engine
    from workbench.backend.environment import environment

    names = wb.devices.available()
    for name in names:
        found = environment(name)
        shown = ("cores",) if name.startswith("CPU") else engine.settings(name)
        yield Finding(name, ", ".join([found["hardware"], *(f"{k}={found[k]}" for k in shown)]))
    if shutil.which("nvidia-smi") and all(name.startswith("CPU") for name in names):
        hint = "To use one, " + (
            "run in WSL2." if sys.platform == "win32" else "add the gpu extra."
        )
        yield Finding("GPU", "NVIDIA's driver is here, but no GPU is in use", hint=hint)
    is_on, backend = found["onednn"] == "1", found["backend"]
    could_be = backend == "tensorflow" and not is_on and startup.onednn_helps()
    hint = f"Convolutions are faster with {startup.ONEDNN}=1." * could_be
    yield Finding("CPU kernels", "oneDNN" if is_on else f"{backend}'s own, not oneDNN", hint=hint)


def one_round() -> Iterator[Finding]:
    train, test = wb.datasets.digits()
    sgd = wb.optimizers.build_sgdm(0.3)
    process = wb.algorithms.build_weighted_fed_avg(wb.models.digits_logreg, sgd)
    run = wb.train(process, wb.data.iid(train, 4), rounds=1, test_data=test, progress=False)
    accuracy = run.history.test_accuracy.iloc[0]
    where = f"{run.environment['backend']}, {run.devices[0]}, loop {run.loop}"
    text = f"one round ({where}) took the digits from chance to {accuracy:.0%} accuracy"
    if not accuracy > 0.5:
        raise ArithmeticError(f"{text}, which is far too little")
    yield Finding(
        "training", text + (run.loop != "xla") * f". The loop's reason: {run.loop_reason}"
    )
