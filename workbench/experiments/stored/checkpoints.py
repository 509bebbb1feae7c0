"""`checkpoint_dir`: the same call continues where it stopped."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from workbench.experiments import settings
from workbench.experiments.experiment import Session
from workbench.experiments.run import Run
from workbench.experiments.stored import folders, storage
from workbench.runtime.trees import Tree

_NO_BEARING_ON_INITIAL_WEIGHTS = {"cores", "onednn", "workbench", "block_width"}


@contextlib.contextmanager
def kept_in(
    folder: folders.Folder | None, new: Run, session: Session, rounds: int
) -> Iterator[tuple[Run, list[Callable[[Run], None]]]]:
    """The run to go on with, which is `new` if none is stored, and the callbacks that store it."""
    if folder is None:
        yield new, []
        return
    path = folders.as_path(folder)
    with folders.locked(path):
        run = _resumed(path, new, session, rounds) if folders.manifest_of(path) else new
        writer = storage.Writer(path, checkpoint=True)
        yield run, [writer.write]
        if run.stopped and run.rounds:
            with contextlib.suppress(KeyboardInterrupt):  # A second one; the folder is whole.
                writer.write(run)


def _resumed(path: Path, new: Run, session: Session, rounds: int) -> Run:
    stored = storage.read(path, _named_tuples(_fresh_states(new, session)))
    changes = _changed_surroundings(stored, new)
    given = dict(new.settings)
    if changes.keys() - _NO_BEARING_ON_INITIAL_WEIGHTS:
        given["initial_weights"] = stored.settings["initial_weights"]
    if found := settings.differences(stored.settings, given, same_keras="keras" not in changes):
        raise ValueError(
            f"The checkpoint in {path} is of another experiment:{settings.listed(found)}\nNothing "
            "was changed. Restore those settings to continue it, or choose another checkpoint_dir."
        )
    if stored.rounds > rounds:
        raise ValueError(
            f"The checkpoint in {path} has {stored.rounds} rounds, and keeps no weights from round "
            f"{rounds}. Nothing was changed. Ask for rounds={stored.rounds} or more, or choose "
            "another checkpoint_dir."
        )
    _settle_last_evaluation(stored, session, is_last=stored.rounds == rounds)
    if stored.rounds == rounds:
        return dataclasses.replace(
            stored, stopped=None, experiment=new.experiment, pure_model=new.pure_model
        )
    then = dict(stored.environment)
    earlier = then.pop("earlier", [])
    if changes:
        earlier = [*earlier, {"until_round": stored.rounds, **then}]
        warnings.warn(
            f"The run continues in another environment, so its last bits may differ from those of "
            f"an unbroken run:{settings.listed(list(changes.values()))}",
            stacklevel=5,
        )
    environment = new.environment | ({"earlier": earlier} if earlier else {})
    kept: dict[str, Any] = {name: getattr(stored, name) for name in ("state", "start", "records")}
    return dataclasses.replace(new, environment=environment, _settings=given, **kept)


def _changed_surroundings(stored: Run, new: Run) -> dict[str, str]:
    then, now = (r.environment | {"block_width": r.block_width} for r in (stored, new))
    return {
        name: f"{name} was {then.get(name)!r} and is now {value!r}"
        for name, value in now.items()
        if then.get(name) != value
    }


def _settle_last_evaluation(run: Run, session: Session, is_last: bool) -> None:
    """A round between two evaluations has one only if the run ends there."""
    if run.rounds % session.experiment.eval_every == 0:
        return
    row, test = run.records[-1].row, session.test_metrics(run.state)
    if is_last and test.keys() <= row.keys():
        return
    rest = {name: value for name, value in row.items() if name not in test}
    head = {name: v for name, v in rest.items() if name == "round" or name.startswith("train_")}
    run.records[-1] = run.records[-1]._replace(row=head | test | rest if is_last else rest)


def _fresh_states(new: Run, session: Session) -> Tree:
    setup = session.experiment.process.setup
    x = setup.model.layout.split(new.state.weights).shared
    return [*new.state, setup.algorithm.initialize_client(x)]


def _named_tuples(nest: Tree) -> Iterator[type]:
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        yield type(nest)
    if isinstance(nest, dict | list | tuple):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from _named_tuples(item)
