"""Gradients, compiling, looping and placing on JAX. `on_tensorflow` documents the names."""

import collections
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from workbench.runtime.trees import Tensor, Tree

CompileError = ()
tensor = jnp.asarray
summary = str


class Compiled:
    def __init__(self, function: Callable[..., Tree], xla: bool = False, any_length: int = 0):
        self._seen: set[Any] = set()
        self._lock = threading.Lock()
        self._function = jax.jit(function)

    def __call__(self, *args: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(args)
        key = structure, *map(np.shape, leaves)
        with self._lock:  # One lane compiles while the others wait.
            if key not in self._seen:
                result = self._function(*args)
                self._seen.add(key)
                return result
        return self._function(*args)

    @property
    def traces(self) -> int:
        return len(self._seen)

    def operations(self) -> collections.Counter[str]:
        raise NotImplementedError("Listing a graph's operations needs the TensorFlow back end.")


def operations(function: Callable[..., Tree], *args: Tree) -> set[str]:
    return set()  # All of JAX is XLA, so there is no choice for the ops to decide.


def primitives(function: Callable[[], Tree]) -> set[str]:
    def within(jaxpr: Any) -> set[str]:
        own = {equation.primitive.name for equation in jaxpr.eqns}
        inner = (j for equation in jaxpr.eqns for j in core.jaxprs_in_params(equation.params))
        return own.union(*map(within, inner))

    return within(jax.make_jaxpr(function)().jaxpr)


def current_trace() -> Any:
    return core.get_opaque_trace_state()


def under_xla() -> bool:
    return True


def sealed(function: Callable[..., Tree]) -> Callable[..., Tree]:
    return function


def gradient(function: Callable[[Tree], tuple[Tensor, Tree]], at: Tree) -> tuple[Tree, Tree]:
    return jax.grad(function, has_aux=True)(at)


def repeat(count: Tensor, body: Callable[[Tensor, Tree], Tree], carry: Tree) -> Tree:
    return jax.lax.fori_loop(0, count, body, carry)


def switch(index: Tensor, branches: Sequence[Callable[[], Tree]], like: Tree) -> Tree:
    return jax.lax.switch(index, branches)


def take(array: Tensor, indices: Tensor) -> Tensor:
    return jnp.take(array, indices, axis=0, mode="clip")


def traced_once(function: Callable[[Tree], Tree], like: Tree) -> tuple[Callable[..., Tree], Tree]:
    function = jax.jit(function)
    return function, jax.eval_shape(function, like)


def _name(device: Any) -> str:
    return f"{device.platform.upper()}:{device.id}"


def _devices() -> dict[str, Any]:
    return {_name(d): d for d in (*jax.local_devices(backend="cpu"), *jax.local_devices())}


def devices() -> list[str]:
    return list(_devices())


def on(device: str) -> AbstractContextManager[Any]:
    return jax.default_device(_devices()[device])


def put(tree: Tree, device: str) -> Tree:
    return jax.device_put(tree, _devices()[device])


def resident(array: np.ndarray, device: str) -> Tensor:
    return put(array, device)


def device_of(result: Tensor) -> str:
    return _name(result.device)


def split_cpu(count: int) -> None:
    jax.config.update("jax_num_cpu_devices", count)


def device_kind(device: str) -> str:
    return str(_devices()[device].device_kind)
