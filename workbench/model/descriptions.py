"""Any setting as plain data that is the same in another process, and differs if it changes.

An object becomes a dict with its "class", and a function one with its "function". The package's own
names begin with "wb.". A user's function is described by its instructions and the values it reads,
never by a file, a line or a cell.
"""

import argparse
import collections
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import itertools
import numbers
import os
import random
import site
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import pandas as pd

from workbench.backend import engine
from workbench.data import FederatedData

OWN = "wb."
_PYTHON = f"python {sys.version_info.major}.{sys.version_info.minor}"
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_DEEPEST, _LONGEST = 40, 32
_MOST_CODE = 20_000  # Functions and classes followed. Paths through a large code base never end.
# These, and LOAD_METHOD for LOAD_ATTR, depend on layout and on where a module was imported.
_INCIDENTAL = {"NOP", "PUSH_NULL", "PRECALL", "RESUME", "EXTENDED_ARG", "CACHE"}
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_SPECIAL_METHODS = ("__init__", "__post_init__", "__call__", "__getitem__")
_REMEMBERING = (Iterator, collections.deque, random.Random, np.random.RandomState)


def is_own(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("workbench.")


def is_users(thing: Any) -> bool:
    """Whether a module, class or function is neither the package's nor an installed library's."""
    module = thing if inspect.ismodule(thing) else sys.modules.get(thing.__module__)
    name, file = getattr(module, "__name__", "__main__"), getattr(module, "__file__", None)
    if name.partition(".")[0] in {"workbench", *sys.stdlib_module_names} - {"__main__"}:
        return False
    # A .pth file or PYTHONPATH may lend libraries from another environment's folder.
    lent = {"site-packages", "dist-packages"} & set((file or "").split(os.sep))
    return name == "__main__" or not (lent or (file or "").startswith(_INSTALLED))


def short_hash(value: Any) -> str:
    content = value if isinstance(value, bytes) else ascii(value).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def describe(value: Any) -> Any:
    return _Walk()(value)


def outline(value: Any) -> Any:
    """As `describe`, whose digests stored runs hold, but quick for code that reads large data."""
    return _Walk(quick=True)(value)


def state_of(function: Any) -> str:
    """A digest of all that a function can remember, in libraries' queues and iterators too."""
    return short_hash(_Walk(quick=True, stateful=True)(function))


def as_traced(value: Any) -> tuple[str, list[Any]]:
    """What tracing the value's code would fix, and the variables that it reads.

    TensorFlow's graphs read a variable's present value, so there only its `id` counts.
    """
    variables: list[Any] = []
    walk = _Walk(quick=True, variables=variables if engine.READS_VARIABLES else None)
    return ascii(walk(value)), variables


@dataclasses.dataclass(frozen=True)
class _Walk:
    within: tuple[int, ...] = ()  # The ids of what is being described, against cycles.
    private: bool = False  # Text in a user's code may be a path or a secret, so it is hashed.
    followed: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    quick: bool = False  # See `outline`.
    stateful: bool = False  # See `state_of`.
    variables: list[Any] | None = None  # See `as_traced`.

    def __call__(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return {"class": _name(type(value)), "member": value.name}
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        if isinstance(value, str):
            return f"text {short_hash(str(value))}" if self.private else str(value)
        if isinstance(value, int | float | None):
            return value
        if isinstance(value, bytes | numbers.Number | range | slice | os.PathLike):
            return {"class": type(value).__name__, "digest": short_hash(str(value))}
        if id(value) in self.within or len(self.within) > _DEEPEST:
            return {"class": type(value).__name__}
        if callable(value) and self.private and next(self.followed) > _MOST_CODE:
            return {"class": type(value).__name__}
        inner = dataclasses.replace(self, within=(*self.within, id(value)))
        if self.stateful and is_own(type(value)) and not callable(value):
            return {"class": _name(type(value))}  # Such as the data or the run, which are large.
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            items = inner._collection(value)
            long = self.private and len(value) > _LONGEST
            return {"class": "data", "digest": short_hash(items)} if long else items
        if dataclasses.is_dataclass(value) and is_own(type(value)):
            return {"class": _name(type(value)), **inner._named(_attributes(value))}
        try:
            return dataclasses.replace(inner, private=True)._code_or_object(value)
        except Exception:  # Every run is described, and an object that resists must not stop it.
            return {"class": type(value).__name__}

    def _collection(self, value: Any) -> Any:
        if isinstance(value, collections.defaultdict) and self.private:
            return {"default": self(value.default_factory), "items": self(dict(value))}
        if isinstance(value, Mapping):
            return {self._key(key): self(item) for key, item in value.items()}
        if isinstance(value, set | frozenset):
            return sorted(map(self, value), key=ascii)
        return (list if isinstance(value, list) else tuple)(map(self, value))

    def _key(self, key: Any) -> Any:
        plain = self(key)
        return plain if isinstance(plain, str | int | float | None) else short_hash(plain)

    def _named(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {str(name): self(value) for name, value in values.items()}

    def _code_or_object(self, value: Any) -> dict[str, Any]:
        if self.variables is not None and hasattr(type(value), "assign_add"):
            self.variables.append(value)
            return {"class": "variable"}
        if self.variables is not None and isinstance(value, keras.Layer):  # Such as a teacher.
            self.variables.extend(value.weights)
        if content := (self.quick and _checksum(value)) or _content(value):
            return {"class": "data", "digest": content}
        if self.stateful and isinstance(value, _REMEMBERING) and not is_users(type(value)):
            return {"state": self(_memory(value))}
        if inspect.isfunction(value):
            return self._function(value)
        if inspect.isclass(value):
            return self._class(value)
        if inspect.ismodule(value):
            return {"class": "module", "name": value.__name__}
        if isinstance(value, functools.partial):
            given = {"of": value.func, "args": value.args, "keywords": value.keywords}
            return {"class": "partial", **self._named(given)}
        if inspect.ismethod(value):
            return self._function(value.__func__) | {"self": self(value.__self__)}
        if inspect.isbuiltin(value) or isinstance(value, np.ufunc | types.MethodWrapperType):
            return {"function": value.__name__, "self": self(getattr(value, "__self__", None))}
        if isinstance(value, property):
            return self(value.fget)
        if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return self(wrapped if inspect.isfunction(wrapped) else value.__wrapped__)
        held = _attributes(value) or (_containers(value) if self.stateful else {})
        return self._named(held) | self._class(type(value))

    def _class(self, cls: type) -> dict[str, Any]:
        members = {
            name: member
            for base in reversed(cls.__mro__)
            if is_users(base)
            for name, member in vars(base).items()
            if _is_written(base, name, member)
        }
        return {"class": _name(cls)} | ({"members": self._named(members)} if members else {})

    def _function(self, function: Any) -> dict[str, Any]:
        code, reads = function.__code__, dict(function.__kwdefaults__ or {})
        arguments = reversed(code.co_varnames[: code.co_argcount])
        reads |= dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and cell != types.CellType():
                reads[name] = cell.cell_contents
        described: dict[str, Any] = {"function": _name(function)}
        if is_users(function):
            steps = list(_steps(code))
            loaded = [name for op, name in steps if op in ("LOAD_GLOBAL", "LOAD_NAME")]
            reads |= {n: function.__globals__[n] for n in loaded if n in function.__globals__}
            reads |= _read_from_modules(reads, [name for op, name in steps if op == "LOAD_ATTR"])
            if self.quick:
                reads |= {n: v.shape for n, v in reads.items() if _is_only_measured(n, v, steps)}
            if self.stateful:
                reads |= _global_generators(reads, steps)
            constants = [c for op, c in steps if op.endswith(("_CONST", "_SMALL_INT"))]
            described["constants"] = [c for c in constants if isinstance(c, int | float)]
            described["code"] = {_PYTHON: short_hash(steps)}
        elif "<locals>" not in function.__qualname__:
            return described  # A library's function goes by its name, whatever the release.
        reads = {n: v for n, v in reads.items() if not inspect.ismodule(v)}
        return described | {"reads": self._named(reads)}


def _name(thing: Any) -> str:
    return OWN + thing.__name__ if is_own(thing) else thing.__name__


def _content(value: Any) -> str | None:
    """A hash of an array, a table or federated data."""
    if isinstance(value, FederatedData):
        return value.digest()
    if isinstance(value, pd.Series | pd.DataFrame | pd.Index):
        return short_hash(pd.util.hash_pandas_object(value.astype(str)).to_numpy().tobytes())
    if type(value).__module__.startswith("networkx.classes") and hasattr(value, "edges"):
        return short_hash((list(value), list(value.edges)))
    if isinstance(value, np.random.Generator):
        return short_hash(value.bit_generator.state)
    eager = keras.ops.is_tensor(value) and hasattr(value, "__array__")
    if isinstance(value, np.ndarray | keras.Variable) or eager:
        array = np.asarray(value)
        content = describe(array.tolist()) if array.dtype == object else array.tobytes()
        return short_hash((array.dtype.name, array.shape, short_hash(content)))
    return None


def _checksum(value: Any) -> str | None:
    """As `_content` for numbers or a table. It halves the start of a run that reads its data."""
    if isinstance(value, pd.Series | pd.DataFrame):
        with contextlib.suppress(TypeError):  # Cells may hold lists.
            value = pd.util.hash_pandas_object(value).to_numpy()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return None
    checksum = zlib.crc32(np.ascontiguousarray(value).data)
    return short_hash((value.dtype.name, value.shape, checksum))


def _is_only_measured(name: str, value: Any, steps: list[tuple[str, Any]]) -> bool:
    """Whether code reads an array or a table only as `len(name)` or `name.shape`.

    Its content then needs no checksum, with which a second run takes 1.6 times as long to start.
    """
    if not isinstance(value, np.ndarray | pd.Series | pd.DataFrame):
        return False
    uses = [i for i, (op, argument) in enumerate(steps) if op in _LOADS and argument == name]
    return bool(uses) and all(
        steps[i + 1] == ("LOAD_ATTR", "shape")
        or (steps[i - 1] == ("LOAD_GLOBAL", "len") and steps[i + 1] == ("CALL", 1))
        for i in uses
    )


def _global_generators(reads: Mapping[str, Any], steps: list[tuple[str, Any]]) -> dict[str, Any]:
    """Those behind the likes of `np.random.choice` and `random.sample`, where code calls them."""
    found, thing = {}, None
    for op, name in steps:
        if op == "LOAD_ATTR" and inspect.ismodule(thing):
            thing = getattr(thing, name, None)
        else:
            thing = reads.get(name) if op in _LOADS else None
        if inspect.isroutine(thing) and isinstance(getattr(thing, "__self__", None), _REMEMBERING):
            found[f"generator of {name}"] = thing.__self__  # type: ignore[union-attr]
    return found


def _containers(value: Any) -> dict[str, Any]:
    """Where a library's object, such as a `queue.Queue` or a fitted estimator, keeps its state."""
    held = {} if isinstance(value, keras.Layer) else getattr(value, "__dict__", {})
    kinds = list | dict | collections.deque | np.ndarray
    return {n: v for n, v in held.items() if not n.startswith("_") and isinstance(v, kinds)}


def _memory(value: Any) -> Any:
    if inspect.isgenerator(value):
        return value.gi_frame and (value.gi_frame.f_lasti, dict(value.gi_frame.f_locals))
    return list(value) if isinstance(value, collections.deque) else value.__reduce__()[1:]


def _attributes(value: Any) -> dict[str, Any]:
    """What an object was set up with. Of a library's object, only what is sure to be a setting."""
    if dataclasses.is_dataclass(value):
        fields = [field for field in dataclasses.fields(value) if field.compare]
        return {field.name: getattr(value, field.name, None) for field in fields}
    if isinstance(value, keras.Layer):
        return {}
    held = getattr(value, "__dict__", {})
    if is_users(type(value)) or isinstance(value, types.SimpleNamespace | argparse.Namespace):
        slots = [n for n, m in inspect.getmembers(type(value), inspect.ismemberdescriptor)]
        held = {**held, **{n: getattr(value, n, None) for n in slots if not n.startswith("__")}}
        return {n: v for n, v in held.items() if n != "name" or not isinstance(value, keras.Loss)}
    if is_own(type(value)) and callable(value):
        return dict(held)
    settings = str | numbers.Number | list | tuple | np.ndarray | types.FunctionType
    public = {n: v for n, v in held.items() if not n.startswith("_") and n != "name"}
    return {n: v for n, v in public.items() if isinstance(v, settings)} if callable(value) else {}


def _is_written(cls: type, name: str, member: Any) -> bool:
    """Whether a class's member is the user's own text, not something that Python added."""
    if name.startswith("__"):
        generated = name == "__init__" and dataclasses.is_dataclass(cls)
        return name in _SPECIAL_METHODS and not generated
    return name != "_abc_impl" and not inspect.ismemberdescriptor(member)


def _steps(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """The instructions, those of inner functions too, without positions or local names."""
    kept = [step for step in dis.get_instructions(code) if step.opname not in _INCIDENTAL]
    for step in kept:
        op, argument = step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), step.argval
        if op == "KW_NAMES" and step.arg is not None:
            argument = code.co_consts[step.arg]
        if isinstance(argument, types.CodeType):
            yield from _steps(argument)
            argument = None
        elif step.opcode in dis.hasjrel:
            argument = sum(other.offset < argument for other in kept)
        elif step.opcode in dis.haslocal and op not in _LOADS:  # Python 3.14 counts LOAD_DEREF.
            argument = step.arg
        elif isinstance(argument, frozenset):
            argument = sorted(map(ascii, argument))
        yield op, argument


def _read_from_modules(reads: Mapping[str, Any], attributes: list[str]) -> dict[str, Any]:
    """Such as `config.RATE`, where `config` is a module of the user's."""
    modules = {name: m for name, m in reads.items() if inspect.ismodule(m) and is_users(m)}
    return {f"{n}.{a}": vars(m)[a] for n, m in modules.items() for a in attributes if a in vars(m)}


def listed(found: list[str]) -> str:
    """The first few differences, a line each."""
    more = [f"and {len(found) - 6} more"] if found[6:] else []
    return "".join(f"\n  - {line}" for line in found[:6] + more)
