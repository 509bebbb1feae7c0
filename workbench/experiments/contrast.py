"""The settings in which two runs differ, by where in a round they act."""

import enum
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench.experiments.names import layer_names
from workbench.experiments.rerun import Retake
from workbench.runtime.model import PureModel
from workbench.runtime.weights import layers_of


class Difference(NamedTuple):
    cause: str
    detail: str


def on_clients(a: Retake, b: Retake) -> list[Difference]:
    """What can change a client's work, apart from its batches and its key."""
    found = [*_models(a.setup.model, b.setup.model), *_algorithms(a, b)]
    found += _setting("aggregation", "model_distributor", a.setup.distributor, b.setup.distributor)
    for name in a.setup.algorithm.optimizers.keys() & b.setup.algorithm.optimizers.keys():
        found += _optimizers(name, a, b) if name != "server_optimizer" else ()
    return found


def on_server(a: Retake, b: Retake) -> list[Difference]:
    """What can change the new weights, given the clients' updates."""
    weightings = a.setup.client_weighting, b.setup.client_weighting
    found = [*_setting("aggregation", "client_weighting", *weightings)]
    for slot, aggregator in a.setup.aggregators.items():
        other = b.setup.aggregators.get(slot, aggregator)
        found += _setting("aggregation", f"{slot}_aggregator", aggregator, other)
    if all("server_optimizer" in side.setup.algorithm.optimizers for side in (a, b)):
        found += _optimizers("server_optimizer", a, b)
    return found


def in_arithmetic(a: Retake, b: Retake) -> list[str]:
    """What changes the order of operations, and nothing else."""

    def facts(side: Retake) -> dict[str, Any]:
        loop = side.site.choice.name
        return {
            "the loop": loop,
            "the kind of device": side.site.devices[0].partition(":")[0],
            "block_width": side.site.block_width,
        }

    ours, theirs = facts(a), facts(b)
    found = [
        _against(name, ours[name], theirs[name]) for name in ours if ours[name] != theirs[name]
    ]
    if not found and ours["the loop"] == "xla" and a.site.feed.shapes != b.site.feed.shapes:
        return ["XLA compiled for other batch sizes"]
    return found


def _algorithms(a: Retake, b: Retake) -> Iterator[Difference]:
    ours, theirs = a.setup.algorithm, b.setup.algorithm
    kinds = type(ours).__name__, type(theirs).__name__
    if kinds[0] != kinds[1]:
        yield Difference(
            "algorithm", "the algorithm is {} in one run and {} in the other".format(*kinds)
        )
        return
    for name in vars(ours).keys() & vars(theirs).keys() - ours.optimizers.keys():
        values = (
            _number(side.round.server.state[name])
            if name in ours.hparams
            else getattr(side.setup.algorithm, name)
            for side in (a, b)
        )
        yield from _setting("hyperparameter", name, *values)


def _optimizers(name: str, a: Retake, b: Retake) -> Iterator[Difference]:
    """Hyperparameters are read from the round's state, where `hparams=` and schedules put them."""
    rules = [side.setup.algorithm.optimizers[name] for side in (a, b)]
    ours, theirs = (
        {k: _number(v) for k, v in rule.get_hparams(side.round.server.state[name]).items()}
        for rule, side in zip(rules, (a, b), strict=True)
    )
    shared = [key for key in ours if key in theirs]
    if _essence(rules[0], shared) != _essence(rules[1], shared):
        yield Difference("hyperparameter", _against(name, *rules))
    for key in shared:
        label = name.removesuffix("optimizer") + key
        yield from _setting("hyperparameter", label, ours[key], theirs[key])


def _models(a: PureModel, b: PureModel) -> Iterator[Difference]:
    yield from _setting("model", "batch_norm", a.batch_norm, b.batch_norm)
    if a.batch_norm == b.batch_norm and a.layout != b.layout:
        yield Difference("model", "other weights are local or frozen")
    for part in ("loss", "loss_weights"):
        yield from _setting("model", f"the {part}", a.architecture[part], b.architecture[part])
    layers = a.architecture["layers"], b.architecture["layers"]
    if len(layers[0]) != len(layers[1]):
        kinds = ([kind for kind, _ in side[1:]] for side in layers)
        yield Difference("model", _against("the list of layers", *kinds))
        return
    names = layer_names(a.keras)
    for layer, (kind, ours), (other, theirs) in zip(layers_of(a.keras), *layers, strict=True):
        name, ours, theirs = f"layer {names[id(layer)]}", ours or {}, theirs or {}
        if kind != other:
            draws_alike = "rate" in ours and ours["rate"] == theirs.get("rate")
            yield Difference("random draw" if draws_alike else "model", _against(name, kind, other))
            continue
        for key in (k for k in ours if not k.endswith("initializer")):
            cause = "hyperparameter" if isinstance(ours[key], float) else "model"
            cause = "random draw" if key == "seed" else cause
            yield from _setting(cause, f"the {key} of {name}", ours[key], theirs.get(key))


def _setting(cause: str, name: str, a: Any, b: Any) -> Iterator[Difference]:
    if _essence(a) != _essence(b):
        yield Difference(cause, _against(name, a, b))


def _against(name: str, a: Any, b: Any) -> str:
    ours, theirs = (x.name if isinstance(x, enum.Enum) else repr(x) for x in (a, b))
    if ours == theirs or max(len(ours), len(theirs)) > 120 or " at 0x" in ours + theirs:
        return f"{name} differs"
    return f"{name} is {ours} in one run and {theirs} in the other"


def _number(value: Any) -> float:
    return float(str(np.asarray(value)[()]))  # 0.1, not 0.10000000149


def _essence(value: Any, without: list[str] | None = None, depth: int = 12) -> Any:
    """Plain data that is equal for two objects made alike, such as a lambda written twice."""
    inner = functools.partial(_essence, without=without, depth=depth - 1)
    if not depth:
        return None
    if isinstance(value, str | bytes | int | float | enum.Enum | type | types.ModuleType | None):
        return value
    if isinstance(value, Mapping):
        return {k: inner(v) for k, v in value.items() if k not in (without or ())}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, types.CodeType):
        return inner([value.co_code, value.co_consts, value.co_names])
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return inner([value.__code__, value.__defaults__, cells])
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    return [type(value).__name__, inner(vars(value))] if hasattr(value, "__dict__") else repr(value)
