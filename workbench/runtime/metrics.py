"""A model's metrics as sums, which add up over batches and clients before they are finalised."""

from typing import Any

import keras
import numpy as np
from keras import ops

from workbench.runtime import trees
from workbench.runtime.backend import engine
from workbench.runtime.building import KERAS_LOCK
from workbench.runtime.trees import Tensor, Tree

Tally = dict[str, Tree]
"""`num_examples`, `num_batches`, `losses` (each times its examples) and metrics' `variables`."""


class Metrics:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._results = engine.Compiled(self._keras_results)

    @property
    def _output_losses(self) -> list[keras.Metric]:
        """Keras's trackers of each output's loss."""
        return list(self._model._compile_loss.metrics) if self._model._compile_loss else []

    @property
    def tracked(self) -> list[keras.Metric]:
        """The compiled metrics and those of layers."""
        losses = {id(m) for m in (self._model._loss_tracker, *self._output_losses)}
        return [m for m in self._model.metrics if id(m) not in losses]

    @property
    def _variables(self) -> list[keras.Variable]:
        return list({id(v): v for m in self.tracked for v in m.variables}.values())

    def zero(self) -> Tally:
        names = ["loss", *(m.name for m in self._output_losses)]
        return {
            "num_examples": ops.zeros((), "int32"),
            "num_batches": ops.zeros((), "int32"),
            "losses": {name: ops.zeros((), "float32") for name in names},
            "variables": trees.zeros_like(self._variables),
        }

    def reset(self, scope: keras.StatelessScope) -> None:
        for variable in self._model.metrics_variables:
            scope.add_update((variable, trees.zeros_like(variable)))

    def update(self, x: Tree, y: Tree, outputs: Tree, sample_weight: Tree, real: Tensor) -> None:
        """Counts one batch. If it is padded, `real` is 1 for the rows that count, else 0."""
        compiled = self._model._compile_metrics
        if type(self._model).compute_metrics is not keras.Model.compute_metrics:
            self._model.compute_metrics(x, y, outputs, sample_weight)
        elif compiled is not None and real is None:
            compiled.update_state(y, outputs, sample_weight)
        elif compiled is not None:  # Keras would give `metrics=` no weights, and count padding.
            groups = (
                (compiled._flat_metrics, real),
                (compiled._flat_weighted_metrics, sample_weight),
            )
            for (group,), weight in groups:
                if group:
                    group.update_state(y, outputs, weight)

    def read(self, scope: keras.StatelessScope, loss: Tensor, examples: Tensor) -> Tally:
        """The tally of the one batch that the scope has seen since `reset`."""
        losses = {"loss": loss, **{m.name: m.result() for m in self._output_losses}}
        weight = ops.cast(examples, "float32")
        return {
            "num_examples": ops.cast(examples, "int32"),
            "num_batches": ops.ones((), "int32"),
            "losses": {name: ops.cast(value, "float32") * weight for name, value in losses.items()},
            "variables": [ops.cast(scope.get_current_value(v), v.dtype) for v in self._variables],
        }

    def _keras_results(self, values: list[Tensor]) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        with KERAS_LOCK, keras.StatelessScope(list(zip(self._variables, values, strict=True))):
            for metric in self.tracked:
                result = metric.result()
                results |= result if isinstance(result, dict) else {metric.name: result}
        return results

    def finalize(self, tally: Tally) -> dict[str, Any]:
        """The metrics of a summed tally, as Python numbers. Without examples they are NaN."""
        examples = int(tally["num_examples"])
        results = {
            name: float(total) / (examples or np.nan) for name, total in tally["losses"].items()
        }
        if variables := self._variables:
            values = [
                np.asarray(x, v.dtype) for x, v in zip(tally["variables"], variables, strict=True)
            ]
            for name, result in self._results(values).items():
                results[name] = np.where(examples > 0, result, np.nan).tolist()
        return {
            "loss": results.pop("loss"),
            **results,
            "num_examples": examples,
            "num_batches": int(tally["num_batches"]),
        }
