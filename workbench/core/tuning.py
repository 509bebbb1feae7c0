"""The hyperparameters that are fields of aggregators, and of their like.

Those objects never change. To use other values, a round works with copies that hold them: numbers
on the host, and tensors in compiled code, which so serves every value.
"""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Path = tuple[str, ...]
"""The attributes, or keys, that lead to a field."""


def paths(parts: Iterable[tuple[str, Path, Any]], taken: Iterable[str]) -> dict[str, Path]:
    """By name. Each part has a prefix for its names, a path, and an object or None."""
    found: dict[str, Path] = {}
    for prefix, path, part in parts:
        for name, rest in _of(part):
            while prefix + name in (*taken, *found):
                name = f"inner_{name}"
            found[prefix + name] = *path, *rest
    return found


def _of(part: Any) -> Iterator[tuple[str, Path]]:
    """Its `hparams`, and those of `_hparam_paths` that it has: only a quantizer has bits."""
    names = getattr(part, "hparams", ())
    fields = {name: name for name in names} if isinstance(names, tuple) else {}
    for name, dotted in (fields | getattr(part, "_hparam_paths", {})).items():
        with contextlib.suppress(AttributeError):
            get(part, path := tuple(str(dotted).split(".")))
            yield name, path
    if (inner := getattr(part, "inner", None)) is not None:
        yield from ((name, ("inner", *path)) for name, path in _of(inner))


def get(thing: Any, path: Path) -> Any:
    return functools.reduce(_child, path, thing)


def replaced(thing: Any, path: Path, value: Any, check: bool) -> Any:
    """A copy. With `check`, each object on the way runs its `__post_init__` again."""
    if not path:
        return value
    value = replaced(_child(thing, path[0]), path[1:], value, check)
    if isinstance(thing, Mapping):
        return {**thing, path[0]: value}
    object.__setattr__(thing := copy.copy(thing), path[0], value)
    if check and hasattr(thing, "__post_init__") and hasattr(thing, "__dict__"):
        before = {name: repr(held) for name, held in vars(thing).items()}
        thing.__post_init__()
        if derived := [
            name for name, held in vars(thing).items() if repr(held) != before.get(name)
        ]:
            raise ValueError(
                f"{type(thing).__name__} works out {derived[0]} beforehand, so a hyperparameter's "
                "new value would not reach it. Work it out in encode and decode, or in a property."
            )
    return thing


def _child(thing: Any, name: str) -> Any:
    return thing[name] if isinstance(thing, Mapping) else getattr(thing, name)
