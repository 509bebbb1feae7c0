"""`on_interrupt`: what Ctrl-C, or a notebook's stop button, does to work that is half done."""

import warnings
from typing import Any

CHOICES = ("return", "raise")


def check(on_interrupt: Any) -> None:
    if on_interrupt not in CHOICES:
        raise ValueError(f"on_interrupt must be 'return' or 'raise', not {on_interrupt!r}.")


def report(on_interrupt: str, result: Any, done: str) -> None:
    """Warns or raises if the result was interrupted. `done` is such as "3 of 10 rounds"."""
    if result.stopped != "interrupt":
        return
    if on_interrupt == "raise":
        # No subclass: only after this very class does Python tell the shell that it was Ctrl-C.
        interrupt: Any = KeyboardInterrupt(f"Interrupted after {done}, which .result holds.")
        interrupt.result = result
        raise interrupt
    warnings.warn(
        f"Interrupted after {done}, so the result is incomplete. To have an interrupt end a "
        "script, pass on_interrupt='raise'.",
        RuntimeWarning,
        stacklevel=3,
    )
