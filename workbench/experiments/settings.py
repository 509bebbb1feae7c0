"""`run.settings`: everything that fixes a run's numbers, as plain data that can be compared."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from workbench.data.federated import FederatedData, from_clients
from workbench.experiments.descriptions import describe, is_users
from workbench.experiments.experiment import Experiment
from workbench.runtime import keys, trees
from workbench.runtime.model import PureModel
from workbench.runtime.weights import layers_of

Settings = dict[str, Any]
PROCESS = (
    *("algorithm", "aggregators", "distributor", "metrics_aggregator", "client_weighting"),
    *("client_learning_rate_fn", "loop"),
)
TRAINING = ("sampler", "batching", "seed", "hparams", "attack", "failures", "eval_every", "delta")


def of_experiment(experiment: Experiment, initial_weights: str) -> Settings:
    """All but the data. Taken as a run starts, since what its functions read may change later."""
    setup = experiment.process.setup
    return {
        **{name: describe(getattr(setup, name)) for name in PROCESS},
        **{name: describe(getattr(experiment, name)) for name in TRAINING},
        "model": of_model(setup.model),
        "initial_weights": initial_weights,
        "keys": keys.VERSION,
    }


def of_data(experiment: Experiment) -> Settings:
    """The digests of the data, which take a pass over all of it."""
    test = experiment.test_data
    if test is not None and not isinstance(test, FederatedData):
        test = from_clients({0: test})
    return {"data": digest(experiment.data), "test_data": None if test is None else digest(test)}


def digest(data: FederatedData) -> str:
    """Data on demand goes by its version, which is easily forgotten, so one client is read too."""
    if not data.on_demand:
        return data.digest()
    return f"{data.digest()} {from_clients({0: data[data.client_ids[0]]}).digest()}"


def of_model(model: PureModel) -> Settings:
    def spec(array: Any) -> str:
        return " ".join(map(str, [array.dtype.name, *array.shape[1:]]))

    return {
        **describe(model.architecture),
        "own_code": _own_code(model.keras),
        "batch_norm": model.batch_norm,
        "roles": list(model.layout.roles),
        "input": trees.map(spec, model._example),
    }


def _own_code(model: keras.Model) -> list[Any]:
    """The user's layers, activations and losses, which a Keras config gives by name alone."""
    used = keras.tree.flatten(model.loss)
    for layer in layers_of(model):
        used += [layer, *(getattr(layer, name, None) for name in ("function", "activation"))]
    used += [getattr(item, "fn", None) for item in used]
    code = [item if hasattr(item, "__code__") else type(item) for item in used if callable(item)]
    return [describe(item) for item in dict.fromkeys(code) if is_users(item)]


def differences(stored: Settings, given: Settings, *, same_keras: bool = True) -> list[str]:
    """Each difference in words. Another Keras may list more or fewer options for one layer."""

    def apart(settings: Settings) -> tuple[Settings, Settings]:
        model = {name: v for name, v in settings["model"].items() if name != "input"}
        return {n: v for n, v in settings.items() if n != "model"}, model

    (rest, model), (given_rest, given_model) = apart(stored), apart(given)
    found = [
        *_compare("model", model, given_model, shared_only=not same_keras),
        *_compare("", rest, given_rest, shared_only=False),
    ]
    if any(d.path == "seed" or d.path.startswith("model") for d in found):
        found = [d for d in found if d.path != "initial_weights"]  # That follows.
    return list(map(str, found))


@dataclasses.dataclass
class _Difference:
    path: str
    stored: Any
    given: Any

    def __str__(self) -> str:
        path = self.path.replace("sampler.size", "clients_per_round").removeprefix("batching.")
        if path.endswith(".code"):
            return f"{path.removesuffix('.code')} has other code"
        if path.startswith("model.roles["):
            weight = path.removeprefix("model.roles")[1:-1]
            return f"weight {weight} was {self.stored} and is now {self.given} (see local_layers)"
        if path == "initial_weights":
            return "the initial weights differ"
        if (
            path.rpartition(".")[2] in ("data", "test_data", "digest")
            and self.stored
            and self.given
        ):
            return f"{path.removesuffix('.digest')} has other content"
        return f"{path} was {_brief(self.stored)} and is now {_brief(self.given)}"


def _compare(path: str, a: Any, b: Any, shared_only: bool) -> Iterator[_Difference]:
    if isinstance(a, Mapping) and isinstance(b, Mapping) and _kind(a) == _kind(b):
        for key in {**a, **b}:
            if key == "code" and _is_users_function(a):
                # Instructions compare only under one version of Python.
                if any(b[key].get(python, code) != code for python, code in a[key].items()):
                    yield _Difference(f"{path}.code", a[key], b[key])
            elif key == "function" and _is_users_function(a):
                continue  # It may be renamed.
            elif (key in a and key in b) or not shared_only:
                inner = f"{path}.{key}".lstrip(".") if isinstance(key, str) else f"{path}[{key}]"
                yield from _compare(inner, a.get(key), b.get(key), shared_only)
    elif isinstance(a, list | tuple) and isinstance(b, list | tuple) and len(a) == len(b):
        for i, pair in enumerate(zip(a, b, strict=True)):
            yield from _compare(f"{path}[{i}]", pair[0], pair[1], shared_only)
    elif a != b and (a == a or b == b):  # NaN is the same setting as NaN.
        yield _Difference(path, a, b)


def _kind(described: Mapping[Any, Any]) -> Any:
    """What must agree for two descriptions to be compared in detail."""
    names = described.get("class"), described.get("function")
    return _is_users_function(described) or [name for name in names if isinstance(name, str)]


def _is_users_function(described: Mapping[Any, Any]) -> bool:
    return described.keys() >= {"function", "code", "constants", "reads"}


def _brief(value: Any) -> str:
    if isinstance(value, Mapping) and (name := value.get("class") or value.get("function")):
        return str(name).removeprefix("wb.")
    if isinstance(value, list) and value and all(isinstance(v, list) and v for v in value):
        value = [v[0] if isinstance(v[0], str) else v for v in value]  # Layers, by their class.
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:97]}..."


def listed(found: list[str]) -> str:
    """The first few differences, a line each."""
    more = [f"and {len(found) - 6} more"] if found[6:] else []
    return "".join(f"\n  - {line}" for line in found[:6] + more)
