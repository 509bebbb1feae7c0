"""The `Backend` on TensorFlow. `protocol` says what each name is for."""

import collections
import functools
import logging
import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import optree
import tensorflow as tf

from workbench import startup
from workbench.backend import (
    bounded,
    gpu,
    internals,
    protocol,
    tensorflow_graphs,
    trees,
    xla_cache,
    xla_draws,
)
from workbench.backend.protocol import Function
from workbench.backend.rows import with_row
from workbench.backend.trees import Tensor, Tree
from workbench.data.memory import ALIGNMENT

NAME, ALWAYS_XLA, READS_VARIABLES = "tensorflow", False, True
ONEDNN = bool(internals.uses_onednn())
os.environ[startup.ONEDNN] = str(int(ONEDNN))  # So that workers started from here compute alike.
startup.check_onednn(ONEDNN)
gpu.prepare_tensorflow(tf)
COMPILE_ERRORS: tuple[type[Exception], ...] = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.InternalError,
)
named, take, in_strategy_scope = tf.name_scope, tf.gather, tf.distribute.has_strategy
with_rows, same_draws = bounded.with_rows, xla_draws.as_without_xla
_FEW_ROWS, _WIDE_ROW = 64, 256

# TensorFlow takes the many functions that share `traced`'s code for one that keeps retracing.
tf.get_logger().addFilter(
    lambda record: not (record.levelno == logging.WARNING and "traced.__init__" in str(record.args))
)


def tensorflow(feature: str, cure: str) -> Any:
    return tf


class traced:
    """`function` as a graph, for arguments with the shapes and types of those `like` them."""

    def __init__(self, function: Function, *like: Tree, any_length: int = 0, **options: Any):
        leaves, structure = trees.flatten(like)
        loose = len(trees.leaves(like[:any_length]))
        specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in leaves[:loose]]
        specs += [tf.TensorSpec(x.shape, x.dtype) for x in leaves[loose:]]

        def flat(*leaves: Tensor) -> list[Tensor]:
            outputs, self.result = trees.flatten(function(*structure.unflatten(leaves)))
            return outputs

        with tf.device(None):
            graph = tf.function(flat, autograph=False, **options)
            try:
                self.concrete = graph.get_concrete_function(*specs)
            except (RuntimeError, ValueError) as error:
                gpu.explain(error)
                raise
        self.shapes = self.result.unflatten(self.concrete.outputs)

    def __call__(self, *args: Tree) -> Tree:
        call = internals.call_flat(self.concrete)
        try:
            return self.result.unflatten(call(trees.leaves(args), self.concrete.captured_inputs))
        except tf.errors.OpError as error:
            gpu.explain(error)
            raise

    def operations(self) -> collections.Counter[str]:
        definition = self.concrete.graph.as_graph_def()
        inner = (node for function in definition.library.function for node in function.node_def)
        return collections.Counter(node.op for node in (*definition.node, *inner))


class compiled(protocol.Compiled):
    def __init__(self, function: Function, xla: bool = False, any_length: int = 0) -> None:
        self._function, self._xla, self._any_length = function, xla, any_length
        self.seen, self._lock = {}, threading.Lock()

    def bind(self, *args: Tree) -> Callable[[], Tree]:
        leaves, structure = trees.flatten(args)
        leaves, loose = [*map(tensor, leaves)], len(trees.leaves(args[: self._any_length]))
        shapes = (internals.shape_tuple(x)()[i < loose :] for i, x in enumerate(leaves))
        key = structure, *shapes, *(x.dtype for x in leaves)
        with self._lock:
            if (graph := self.seen.get(key)) is None:
                options = {"any_length": self._any_length, "jit_compile": self._xla}
                graph = traced(self._function, *structure.unflatten(leaves), **options)
                if self._xla:
                    graph.concrete = xla_cache.first_like(graph.concrete)
                self.seen[key] = graph
        return functools.partial(graph, leaves)

    def operations(self) -> collections.Counter[str]:
        return sum((graph.operations() for graph in self.seen.values()), collections.Counter())


def sealed(function: Function) -> Function:
    # Inlined, GELU and layer normalisation are fused differently in each loop, and lose their bits.
    return lambda *args: traced(function, *args, experimental_attributes=internals.NO_INLINE)(*args)


def gradient(function: Function, at: Tree) -> tuple[Tree, Tree]:
    leaves, structure = trees.flatten(at)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        # Equal tensors may be one object, which the tape would take for one weight.
        leaves = [tf.identity(leaf) for leaf in leaves]
        tape.watch(leaves)
        value, extra = function(structure.unflatten(leaves))
    found = tape.gradient(value, leaves)
    return structure.unflatten(g if g is None else tf.convert_to_tensor(g) for g in found), extra


def fold(step: Function, carry: Tree, count: Tensor, fetch: Function) -> Tree:
    leaves, structure = trees.flatten(carry)

    def advance(i: Tensor, *leaves: Tensor) -> list[Tensor]:
        return [i + 1, *structure.flatten_up_to(step(structure.unflatten(leaves), fetch(i), i))]

    _, *leaves = tf.while_loop(
        lambda i, *_: i < count, advance, [0, *leaves], parallel_iterations=1
    )
    return structure.unflatten(leaves)


def switch(index: Tensor, branches: Sequence[Function], like: Tree) -> Tree:
    structure = optree.tree_structure(like)
    flat = [lambda branch=branch: structure.flatten_up_to(branch()) for branch in branches]
    return structure.unflatten(trees.leaves(tf.switch_case(index, flat)))


def under_xla() -> bool:
    return not tf.executing_eagerly() and bool(internals.xla_context())


def current_trace() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def nodes(function: Function, *args: Tree) -> Tree:
    graph = traced(function, *args)
    return graph.result.unflatten(tensorflow_graphs.outputs_of(graph.concrete))


def survey(function: Function, *args: Tree) -> protocol.Survey:
    graph = traced(function, *trees.map(tf.convert_to_tensor, args), any_length=1, jit_compile=True)
    obstacle = bounded.obstacle(graph.concrete.graph.get_operations())
    return protocol.Survey(frozenset(graph.operations()), obstacle)


def is_stateful(random_op: str) -> bool:
    return "Stateless" not in random_op


def draws_alike(random_op: str) -> bool:
    return random_op in xla_draws.ALIKE


def tensor(value: Any) -> Tensor:
    # Skips the search for a converter. Without that, a round on digits takes 1.1 times as long.
    if isinstance(value, tf.Tensor):
        return value
    plain = isinstance(value, np.ndarray | np.generic)
    return tf.constant(value) if plain else tf.convert_to_tensor(value)


def stacked(rows: Sequence[Tensor]) -> Tensor:
    return tf.raw_ops.Pack(values=[*map(tensor, rows)])


def unstacked(stack: Tensor, count: int) -> list[Tensor]:
    return [tf.raw_ops.DeepCopy(x=row) for row in tf.unstack(stack)[:count]]


def take_batch(array: Tensor, indices: Tensor) -> Tensor:
    # XLA judges a gather by the size of the whole array, and wakes other threads for a few wide
    # rows. So they are copied one by one. Without that, logreg takes 1.2 times as long.
    count, shape = indices.shape[0], tuple(array.shape[1:])
    on_cpu = under_xla() and all(name.startswith("CPU") for name in devices())
    if not on_cpu or count > _FEW_ROWS or math.prod(shape) < _WIDE_ROW:
        return take(array, indices)
    found = tf.zeros((count, *shape), array.dtype)
    return fold(with_row, found, count, lambda i: take(array, take(indices, i)))


@tf.custom_gradient
def narrow_product(x: Tensor, kernel: Tensor) -> Any:
    # The kernel's gradient is xᵀd, for which XLA repacks the wide x element by element. (dᵀx)ᵀ
    # reads x as it lies, and the barriers keep XLA from folding it back.
    def gradient(d: Tensor) -> tuple[Tensor, Tensor]:
        as_written = tf.grad_pass_through(lambda x: internals.barrier(x)[0])
        flipped = as_written(as_written(tf.transpose(d)) @ x)
        return tf.matmul(d, kernel, transpose_b=True), tf.transpose(flipped)

    return x @ kernel, gradient


def max_pool(images: Tensor, window: tuple[int, int]) -> Tensor:
    # `MaxPoolGrad` searches every window again. A maximum across and then one down give the same
    # values, and send the gradient to the same element, the first of equals.
    (down, across), (height, width, channels) = window, images.shape[1:]
    rows, columns = height // down, width // across
    x = images[:, : rows * down, : columns * across] if height % down or width % across else images
    for length, run in (across, channels), (down, columns * channels):
        x = functools.reduce(tf.maximum, tf.unstack(tf.reshape(x, (-1, length, run)), axis=1))
    return tf.reshape(x, (-1, rows, columns, channels))


def devices() -> list[str]:
    return [device.name.removeprefix("/device:") for device in tf.config.list_logical_devices()]


def device_kind(device: str) -> str:
    kind, _, number = device.partition(":")
    parts = tf.config.get_logical_device_configuration
    behind = [d for d in tf.config.get_visible_devices(kind) for _ in parts(d) or [d]]
    physical = behind[int(number)]
    return str(tf.config.experimental.get_device_details(physical).get("device_name", device))


def settings(device: str) -> dict[str, Any]:
    return gpu.of_tensorflow(tf, device)


def split_cpu(count: int) -> None:
    parts = [tf.config.LogicalDeviceConfiguration()] * count
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)


def block_width(asked: int | None, device: str) -> None:
    if asked is not None:
        raise ValueError("block_width vectorises clients, which needs KERAS_BACKEND=jax.")


def on(device: str) -> AbstractContextManager[Any]:
    return tf.device(f"/device:{device}")


def put(tree: Tree, device: str) -> Tree:
    return tree  # TensorFlow moves a function's arguments itself.


def resident(array: np.ndarray, device: str) -> Tensor:
    # A large, aligned array is shared with the CPU, which saves a copy of all the data.
    aligned = array.ctypes.data % ALIGNMENT == 0
    large = array.nbytes > 2**20 and array.dtype.kind in "fiu" and aligned
    with on(device):
        return tf.identity(
            tf.experimental.dlpack.from_dlpack(array.__dlpack__()) if large else array
        )


def device_of(result: Tensor) -> str:
    return str(result.device).rpartition("device:")[2]
