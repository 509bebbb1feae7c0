"""Checks the answers to the notebooks' exercises."""

from collections.abc import Callable
from typing import Any


def check(answer: Any, is_right: Callable[[Any], Any], hint: str) -> None:
    """Prints whether `answer` is right. `None` stands for an exercise not yet tried."""
    if answer is None:
        print("Not answered yet.")
        return
    try:
        right = bool(is_right(answer))
    except Exception as error:  # A student's slip should not stop "Run all".
        print(f"Not yet: your answer raised {type(error).__name__}: {error}. Hint: {hint}")
    else:
        print("Correct." if right else f"Not yet. Hint: {hint}")
