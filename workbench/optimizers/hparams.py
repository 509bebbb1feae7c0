"""The range of each hyperparameter, checked alike by the builders and by `set_hparams`."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from workbench.optimizers.tensors import shape_of


class Range(NamedTuple):
    words: str
    holds: Callable[[float], bool]


FINITE = Range("finite", math.isfinite)
NON_NEGATIVE = Range("finite and at least 0", lambda x: 0 <= x < math.inf)
POSITIVE = Range("finite and above 0", lambda x: 0 < x < math.inf)
BELOW_ONE = Range("at least 0 and below 1", lambda x: 0 <= x < 1)

RANGES = {
    "beta_1": BELOW_ONE,
    "beta_2": BELOW_ONE,
    "beta_2_decay": Range("finite and below 0", lambda x: -math.inf < x < 0),
    "clip_norm": POSITIVE,
    "clip_threshold": POSITIVE,
    "clip_value": POSITIVE,
    "decay": BELOW_ONE,
    "epsilon": NON_NEGATIVE,
    "epsilon_1": NON_NEGATIVE,
    "epsilon_2": NON_NEGATIVE,
    "increment_period": Range("a whole number from 1", lambda x: 1 <= x < 2**31 and x % 1 == 0),
    "initial_preconditioner_value": NON_NEGATIVE,
    "initial_scale": Range("finite and at least 1", lambda x: 1 <= x < math.inf),
    "learning_rate": NON_NEGATIVE,
    "momentum": Range("between 0 and 1", lambda x: 0 <= x <= 1),
    "multiplier": Range("finite and at least 1", lambda x: 1 <= x < math.inf),
    "tau": NON_NEGATIVE,
    "weight_decay": NON_NEGATIVE,
}


def checked(name: str, value: Any, allowed: Range | None = None) -> Any:
    """`value` as a Python number within its range. A symbolic scalar passes as it is."""
    is_number = isinstance(value, numbers.Real) or hasattr(value, "dtype")
    if not is_number or isinstance(value, bool | str) or shape_of(value) != ():
        cure = " For a changing rate, use schedule_learning_rate." if callable(value) else ""
        raise TypeError(f"{name} must be one number, not {value!r}.{cure}")
    try:
        number = np.asarray(value, "float64").item()  # AutoGraph would make float() a cast.
    except (TypeError, NotImplementedError):
        if ops.is_tensor(value):  # It has no value until the graph runs.
            return value
        raise
    words, holds = allowed or RANGES[name]
    if not holds(number):
        raise ValueError(f"{name} must be {words}, not {number:.10g}.")
    with np.errstate(over="ignore", under="ignore"):
        rounded = float(np.float32(number))
    if not holds(rounded):
        raise ValueError(f"{name} must be {words}, but float32 rounds {number} to {rounded}.")
    return int(number) if name == "increment_period" else number


def check_fields(optimizer: Any) -> None:
    """Checks a frozen dataclass's numeric settings and leaves them as Python numbers."""
    for name, value in vars(optimizer).items():
        if name in RANGES:
            object.__setattr__(optimizer, name, checked(name, value))
