"""Which loop runs. `auto` follows a rule on the model, the data and the device, never a timing."""

import enum
import re
import sys
from typing import NamedTuple

import keras
import numpy as np

from workbench import arithmetic, startup
from workbench.backend import devices, engine
from workbench.loops.sources import BatchShapes
from workbench.loops.variants import BoundedXla, Iterator, Loop, Python, Reduce, While, Xla
from workbench.model import ModelCheck

LOOPS = ("auto", "python", "reduce", "iterator", "while", "xla")
_TFF_LOOPS = {"DATASET_REDUCE": "reduce", "DATASET_ITERATOR": "iterator"}
FIXED_XLA = "xla for each size"
"""What `loop="xla"` runs if XLA fails on a bounded batch."""
_PLAIN = {loop.name: loop for loop in (Python(), Iterator(), While())}
PADDED = "short batches can be padded without changing the results"
NO_XLA = "XLA cannot compile the model: "
_NOT_IN_XLA = {"EagerPyFunc", "ImageProjectiveTransformV3", "PyFunc"}  # Others fail to compile.
_LACKS = "it has no {} op. A model without that op is faster"
_NO_ONEDNN = (
    ". They are faster with oneDNN, which is off: start Python with TF_ENABLE_ONEDNN_OPTS=1"
)
_NEEDS_FIXED = (
    "batch sizes vary, and under XLA {} needs a fixed one. The run should take XLA, and be faster, "
    "without that op, or if each client's size were a multiple of batch_size"
)
_CUDNN = "it has no cuDNN ops. Give the recurrent layers use_cudnn=False to use XLA"
_MOST_WIDTHS = 3
_MOST_PADDING = 4.0
# A full gradient merges batches into this many rows. Unmerged, Mime Lite is 1.2 times slower.
_MERGED_ROWS = 40


class LoopChoice(NamedTuple):
    """A loop's name, and why it runs."""

    name: str
    reason: str


def requested(loop: str, simulation: bool | None, implementation: enum.Enum | str | None) -> str:
    """The checked name of the loop that a builder's `loop`, or TFF's keywords for it, ask for."""
    if loop not in LOOPS:
        raise ValueError(f"loop must be one of {', '.join(map(repr, LOOPS))}, not {loop!r}.")
    asked = {} if loop == "auto" else {f"loop={loop!r}": loop}
    if simulation is not None:
        spelled = "iterator" if simulation else "reduce"
        asked[f"use_experimental_simulation_loop={simulation}"] = spelled
    if implementation is not None:
        asked[f"loop_implementation={implementation!r}"] = _from_tff(implementation)
    loop, *others = {*asked.values()} or {"auto"}
    words = " and ".join(asked)
    if others:
        raise ValueError(f"{words} ask for different loops. Pass one of them.")
    if loop in _TFF_LOOPS.values():
        engine.tensorflow(f"{words} is a tf.data loop", "leave that out, for loop='auto'")
    return loop


def _from_tff(implementation: enum.Enum | str) -> str:
    """The loop for a member of TFF's `LoopImplementation`, or for its name."""
    name = str(implementation).rpartition(".")[2].upper()
    if name not in _TFF_LOOPS:
        raise ValueError(
            f"loop_implementation must be {' or '.join(map(repr, _TFF_LOOPS))}, not "
            f"{implementation!r}. Leave it out for a fast loop, or choose another with loop=."
        )
    return _TFF_LOOPS[name]


def uses_xla(name: str) -> bool:
    return name in ("xla", FIXED_XLA) or (name == "while" and engine.ALWAYS_XLA)


def choose(name: str, model: ModelCheck, shapes: BatchShapes, device: str) -> LoopChoice:
    """The loop for training."""
    if shapes.ragged and uses_xla(name):
        raise ValueError(
            f"loop={name!r} needs batches that differ in their first axis alone. Pad them to one "
            "shape, or use loop='auto'."
        )
    if model.has_text and name == "xla":
        raise ValueError("XLA cannot compile text inputs. Use loop='auto', or encode the text.")
    if name == "xla" and _uses_cudnn(model):
        raise ValueError(f"{NO_XLA}{_CUDNN}, or use loop='auto'.")
    if name == "auto":
        return _by_rule(model, shapes, device)
    if name == "python":  # The rule would trace the model, which this loop is there to avoid.
        return LoopChoice(name, "it was asked for. 'auto' should be faster")
    best = _by_rule(model, shapes, device).name
    is_slower = best not in (name, "python") and not (uses_xla(name) and best == "xla")
    return LoopChoice(name, "it was asked for" + is_slower * f". {best!r} should be faster")


def _by_rule(model: ModelCheck, shapes: BatchShapes, device: str) -> LoopChoice:
    """The reason for a slow loop also says what would make the run faster."""
    if model.runs_eagerly:
        return LoopChoice("python", "the model has run_eagerly=True. Without that it is faster")
    if shapes.ragged:
        cure = "Pad them to one shape for XLA, which is faster"
        return LoopChoice(
            "python" if engine.ALWAYS_XLA else "while", f"batches differ in shape. {cure}"
        )
    if engine.ALWAYS_XLA:
        return LoopChoice("xla", "JAX compiles everything with XLA")
    if model.has_text:
        cure = "Encode the text as numbers beforehand to make it faster"
        return LoopChoice("while", f"XLA cannot compile text inputs. {cure}")
    if _uses_cudnn(model):
        return LoopChoice("while", NO_XLA + _CUDNN)
    if device.startswith("GPU") and (reason := _against_xla_on_gpu(model, device)):
        return LoopChoice("while", reason)
    operations = model.survey.operations
    if any("Conv" in op and "Convert" not in op for op in operations) and device.startswith("CPU"):
        reason = "its convolutions are slow in an XLA loop on a CPU"
        could_be_faster = not engine.ONEDNN and startup.onednn_helps()
        return LoopChoice("while", reason + could_be_faster * _NO_ONEDNN)
    if model.other_draws:
        return LoopChoice(
            "while",
            f"XLA would draw other numbers for {model.other_draws[0]}. With float32 draws from "
            "keras.random.uniform, normal or dropout, or from wb.keys, it is faster",
        )
    if lacking := sorted(operations & _NOT_IN_XLA):
        return LoopChoice("while", NO_XLA + _LACKS.format(lacking[0]))
    if model.can_pad and shapes.padding <= _MOST_PADDING:
        return LoopChoice("xla", PADDED)
    if _has_few_widths(shapes):
        return LoopChoice("xla", "there are few batch sizes to compile for")
    if _can_bound(model, shapes):
        return LoopChoice("xla", "one compiled step can take batches of every size")
    if shapes.padding > _MOST_PADDING:
        return LoopChoice(
            "while",
            "most batches are far shorter than the longest, so XLA would waste most of its work. "
            "With a smaller batch_size it takes XLA, which is faster for each step",
        )
    if not model.survey.obstacle and arithmetic.VERSION == 1:
        return LoopChoice("while", "batch sizes vary. Without WORKBENCH_ARITHMETIC=1 it is faster")
    return LoopChoice("while", _NEEDS_FIXED.format(model.survey.obstacle))


def _uses_cudnn(model: ModelCheck) -> bool:
    """Keras takes NVIDIA's recurrent kernels wherever it sees a GPU, whichever device trains."""
    recurrent = any(isinstance(layer, keras.layers.RNN) for layer in model.without_jit)
    return recurrent and not devices.only_cpus()


def _against_xla_on_gpu(model: ModelCheck, device: str) -> str | None:
    if sys.platform == "darwin":
        return "TensorFlow has no XLA for a Mac's GPU"
    if layers := model.without_jit:
        return f"{type(layers[0]).__name__} has supports_jit=False, which keeps it from XLA"
    pools = any(op.startswith("MaxPool") for op in model.survey.operations)
    if pools and engine.settings(device)["op_determinism"]:
        return "on a GPU, XLA has no deterministic gradient for max pooling"
    return None


def why_xla_failed(error: Exception) -> str:
    """The cause, and a cure where one is known."""
    if lacking := re.search(r"No registered '(\w+)' OpKernel", str(error)):
        return NO_XLA + _LACKS.format(lacking[1])
    if fixed := re.search(r"(\w+(?: in '.*')?) (?:needs a fixed|must be a compile-)", str(error)):
        return NO_XLA + _NEEDS_FIXED.format(fixed[1])
    return NO_XLA + type(error).__name__


def _has_few_widths(shapes: BatchShapes) -> bool:
    return shapes.widths is not None and len(shapes.widths) <= _MOST_WIDTHS


def _can_bound(model: ModelCheck, shapes: BatchShapes) -> bool:
    fits = bool(shapes.widest) and shapes.padding <= _MOST_PADDING
    return fits and arithmetic.VERSION > 1 and not model.survey.obstacle


def make(
    name: str, model: ModelCheck, shapes: BatchShapes, counts: np.ndarray, device: str, pad: bool
) -> Loop:
    """The loop of that name, for batches of these sizes. Only with `pad` may steps see padding."""
    if not uses_xla(name):
        return Reduce(device) if name == "reduce" else _PLAIN[name]
    few = _has_few_widths(shapes)
    width = shapes.widest or 1 << (int(counts.max()) - 1).bit_length()
    if pad and model.can_pad and not (few and shapes.padding > _MOST_PADDING):
        merge = max(1, _MERGED_ROWS // width) if model.can_merge else 1
        return Xla((width,), pad=True, merge=merge)
    if name != FIXED_XLA and not few and _can_bound(model, shapes):
        return BoundedXla((width,), pad=True)
    return Xla(shapes.widths or tuple(np.unique(counts).tolist()))
