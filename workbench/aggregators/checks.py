"""Checks on the aggregators' settings."""

import numbers
import operator
from typing import Any

import numpy as np

_TESTS = {
    "above": operator.gt,
    "at_least": operator.ge,
    "below": operator.lt,
    "at_most": operator.le,
}
_LARGEST = float(np.finfo("float32").max)


def check_number(name: str, value: Any, *, whole: bool = False, **limits: float) -> None:
    """Requires a finite number that is `above`, `at_least`, `below` or `at_most` the limits."""
    words = " and ".join(f"{test.replace('_', ' ')} {limit}" for test, limit in limits.items())
    message = f"{name} must be a {'whole' if whole else 'finite'} number {words}, not {value!r}."
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    if (whole and not isinstance(value, numbers.Integral)) or not abs(number) <= _LARGEST:
        raise ValueError(message)
    if not all(_TESTS[test](np.float32(number), limit) for test, limit in limits.items()):
        raise ValueError(message)


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
