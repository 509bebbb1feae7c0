"""What has to be settled before TensorFlow is imported, whoever imports it.

oneDNN is the faster of TensorFlow's two sets of routines for a CPU. TensorFlow reads its switch
once, and by itself uses it only on recent processors. `backend.environment` records what is really
in force.
"""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from workbench import arithmetic

ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
_PROCESSOR = Path("/proc/cpuinfo")
_TRY_JAX = re.compile(r"tensorflow\.lite\.python\.util|keras\..*\.orbax_checkpoint")
_NOTICE = re.compile(
    rb"(.*absl::InitializeLog.*\n)?.*(oneDNN custom operations are on|not find cuda drivers).*\n"
)
_SET_LOG_LEVEL = "_ZN4absl12lts_2025012714SetMinLogLevelENS0_18LogSeverityAtLeastE"


def prepare() -> None:
    """oneDNN is on where it helps and off where it errs, unless the user or an import was first."""
    # TensorFlow's C++ log is noise in a notebook; its errors still arrive as exceptions.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if "tensorflow" in sys.modules:
        return
    if onednn_errs():
        os.environ.setdefault(ONEDNN, "0")
    elif arithmetic.VERSION > 1 and has_avx2():
        os.environ.setdefault(ONEDNN, "1")
    # On Windows a notebook does not show the notice, and a console objects to being redirected.
    if os.name != "nt":
        sys.meta_path.insert(0, _LeanImport())


def has_avx2() -> bool:
    """Whether this is Linux, on a processor with the vector instructions that oneDNN gains by."""
    return "avx2" in processor("flags").split()


def onednn_errs() -> bool:
    """Whether its AVX-512 product of an (a, 1, b, c) tensor and a matrix would corrupt memory.

    See https://github.com/tensorflow/tensorflow/issues/117700. Holding it to AVX2 is no cure, for
    convolutions in bfloat16 then fail.
    """
    names = "tensorflow", "tensorflow-cpu"
    found = (d.version for name in names for d in importlib.metadata.distributions(name=name))
    return "avx512f" in processor("flags") and any(v.startswith(("2.20.", "2.21.")) for v in found)


def onednn_helps() -> bool:
    return has_avx2() and not onednn_errs()


def check_onednn(is_on: bool) -> None:
    if is_on and onednn_errs():
        warnings.warn(
            "oneDNN is on, and with this TensorFlow on this processor it can crash or give wrong "
            "numbers, as in a Dense layer on inputs of shape (rows, 1, width, channels). Install "
            f"TensorFlow 2.22, or restart Python with {ONEDNN} unset, and import workbench before "
            "Keras or TensorFlow.",
            RuntimeWarning,
            stacklevel=1,
        )


@functools.cache
def processor(entry: str) -> str:
    """What Linux says of the processor under that name, or else nothing."""
    with contextlib.suppress(OSError), _PROCESSOR.open() as lines:
        return next((x.partition(":")[2].strip() for x in lines if x.startswith(entry)), "")
    return ""


class _LeanImport:
    """A finder for `sys.meta_path`, which has a few modules load inside the contexts below."""

    _looking = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if self._looking or not (name == "tensorflow" or _TRY_JAX.fullmatch(name)):
            return None
        self._looking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._looking = False
        if spec and spec.origin:
            inside = _without_notice if name == "tensorflow" else _without_jax
            spec.loader.exec_module = inside()(spec.loader.exec_module)
        return spec


@contextlib.contextmanager
def _without_notice() -> Iterator[None]:
    """TensorFlow speaks of oneDNN and CUDA before it reads its log level. All else is passed on."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
            _pass_on_log_level()
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            text, is_wanted = held.read(), os.getenv("TF_CPP_MIN_LOG_LEVEL") == "0"
            stderr.write(text if is_wanted else _NOTICE.sub(b"", text))


def _pass_on_log_level() -> None:
    """Part of TensorFlow 2.20 logs through Abseil, which it never tells the level.

    The first compilation would then announce itself. Later versions lack this name, and the need.
    """
    with contextlib.suppress(AttributeError, KeyError, OSError, ValueError):
        folder = Path(str(sys.modules["tensorflow"].__file__)).parent
        set_level = ctypes.CDLL(str(folder / "libtensorflow_framework.so.2"))[_SET_LOG_LEVEL]
        set_level(min(int(os.environ["TF_CPP_MIN_LOG_LEVEL"]), 3))


@contextlib.contextmanager
def _without_jax() -> Iterator[None]:
    """JAX takes 100 MiB. Two modules load it if they can, for a deprecated converter and a patch.

    Whoever imports it before or afterwards gets it as usual.
    """
    modules: dict[str, Any] = sys.modules
    modules.setdefault("jax", None)  # Importing it then raises ImportError.
    try:
        yield
    finally:
        if modules["jax"] is None:
            del modules["jax"]
