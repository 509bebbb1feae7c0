"""`on_interrupt`: what Ctrl-C, or a notebook's stop button, does to work that is half done."""

import warnings
from typing import Any

CHOICES = ("return", "raise")


class Interrupted(KeyboardInterrupt):
    """An interrupt whose `result` is what the call would otherwise have returned."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def check(on_interrupt: Any) -> None:
    if on_interrupt not in CHOICES:
        raise ValueError(f"on_interrupt must be 'return' or 'raise', not {on_interrupt!r}.")


def report(on_interrupt: str, result: Any, done: str) -> None:
    """Warns or raises if the result was interrupted. `done` is such as "3 of 10 rounds"."""
    if result.stopped != "interrupt":
        return
    if on_interrupt == "raise":
        raise Interrupted(f"Interrupted after {done}, which this error's .result holds.", result)
    warnings.warn(
        f"Interrupted after {done}, so the result is incomplete. To have an interrupt end a "
        "script, pass on_interrupt='raise'.",
        RuntimeWarning,
        stacklevel=3,
    )
