"""The progress bar."""

import contextlib
from collections.abc import Callable, Iterator

from tqdm.auto import tqdm

from workbench.experiments.run import Run

_SHOWN = ("train_loss", "test_loss", "test_accuracy")


@contextlib.contextmanager
def shown(run: Run, rounds: int) -> Iterator[Callable[[Run], None]]:
    """A callback that moves a bar: a widget in a notebook, text in a terminal."""
    with tqdm(total=rounds, initial=run.rounds, unit="round") as bar:

        def advance(run: Run) -> None:
            row = run.records[-1].row
            bar.set_postfix({name: row[name] for name in _SHOWN if name in row}, refresh=False)
            bar.update()

        yield advance
