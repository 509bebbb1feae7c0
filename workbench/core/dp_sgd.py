"""DP-SGD on the clients (Abadi et al., 2016): its settings, and the gradient of one step."""

import dataclasses
from typing import Any

from keras import ops

from workbench.backend import Tensor, Tree, engine, keys, trees
from workbench.backend.quantiles import normal_quantiles
from workbench.checks import check_number
from workbench.loops.batches import ClientBatches
from workbench.loops.variants import Loop
from workbench.model import WeightsByRole, row_gradients


@dataclasses.dataclass(frozen=True)
class DPSGD:
    noise_multiplier: float
    clip: float
    hparams = ("noise_multiplier", "clip")

    def __post_init__(self) -> None:
        check_number("noise_multiplier", self.noise_multiplier, at_least=0)
        check_number("clip", self.clip, above=0)


def dp_sgd(noise_multiplier: float, clip: float = 1.0) -> DPSGD:
    """Training that hides each single example of a client, from the server too.

    Give it to a builder as `client_privacy`. It suits a few large clients, such as hospitals, where
    the people to protect are the rows. `dp_aggregator` hides whole clients, and needs many of them.

    With n a client's rows and B the run's `batch_size`, each step takes each row with the
    probability B / n: a *Poisson batch*. The gradient g of each row is clipped by itself, and the
    optimizer gets

        (sum(g * min(1, C / norm(g))) + noise of standard deviation z * C) / B

    also if the batch is empty. An epoch is n / B steps, rounded up. Weights' regularisers see no
    data, so they are added afterwards.

    Each client spends an epsilon of its own, for adding or removing one of its examples, and a
    small client spends the most. `run.clients.epsilon` has it, and `run.history.epsilon` the
    largest. It covers all that the client sends, but for its number of examples, its training
    metrics and what it logs. It fails against anyone who knows the run's seed.

    Batch normalisation and loss scaling are refused, and so is a method that reads a client's data
    other than in one call of `client.train`. Models whose weights are in Keras's dense, 2-D
    convolutional and normalisation layers mostly take a batch at once. Others, and a method's own
    loss, go row by row, which is slower.

    Abadi et al. (2016), "Deep Learning with Differential Privacy",
    https://arxiv.org/abs/1607.00133.

    Args:
        noise_multiplier: z, at least 0. It is the hyperparameter `client_noise_multiplier`.
        clip: C, above 0. It is the hyperparameter `client_clip`.

    Example:
        >>> import workbench as wb
        >>> (x, y), _ = wb.datasets.digits()
        >>> clients = wb.data.from_clients({"big": (x[:900], y[:900]), "small": (x[-90:], y[-90:])})
        >>> sgd, privacy = wb.optimizers.build_sgdm(0.5), wb.dp_sgd(2.0, clip=1.0)
        >>> process = wb.algorithms.build_weighted_fed_avg(
        ...     wb.models.digits_logreg, sgd, client_privacy=privacy
        ... )
        >>> run = wb.train(process, clients, rounds=1, batch_size=30, progress=False)
        >>> run.clients.epsilon.round(1).tolist()
        [0.5, 1.8]
    """
    return DPSGD(noise_multiplier, clip)


def uncovered(what: str) -> ValueError:
    return ValueError(
        f"This method {what}, which DP-SGD's epsilon does not cover. Leave client_privacy out, or "
        "use a method that reads a client's data in one plain call of client.train, as FedAvg does."
    )


@dataclasses.dataclass(frozen=True)
class PrivateGradient:
    """In place of an objective's `gradient`. It fetches the step's Poisson batch itself.

    Its totals are pairs: a vector for each weight that trains, and the sums of the metrics.
    """

    privacy: DPSGD
    objective: Any
    loop: Loop
    batches: ClientBatches
    key: Tensor

    def __call__(self, at: WeightsByRole, _: Any, step: Tensor, scale: Tensor) -> Tree:
        if scale is not None:
            raise ValueError(
                "Loss scaling skips a step if one row overflows, which DP-SGD's noise does not "
                "hide. Leave scale_loss out, and use float32 or mixed_bfloat16."
            )
        count, chunk = self.batches.sample(step)
        width, weights = chunk(0).shape[0], at.shared + at.local

        def add_chunk(total: Tree, _: None, number: Tensor) -> Tree:
            real, key = ops.minimum(count - number * width, width), self.objective.key
            rows = at, chunk(number), real, keys.fold(key, number), step
            return self._at_once(total, *rows) or self._row_by_row(total, *rows)

        # The sum starts from the noise, as vectors, which XLA draws several times as fast.
        start = self._noise(weights, step), self.objective.model.metrics.zero()
        total, sums = self.loop.repeat(add_chunk, start, (count + width - 1) // width)
        g: list[Tensor] = [None] * len(weights)
        for i, x in total.items():
            g[i] = ops.reshape(x, weights[i].shape) / ops.cast(self.batches.count(0), x.dtype)
        g, split = self._with_penalties(g, weights, 1), len(at.shared)
        return (g[:split], g[split:]), at, {**sums, "num_batches": ops.ones((), "int32")}

    @property
    def _variables(self) -> list[Any]:
        return self.objective.model.variables.shared + self.objective.model.variables.local

    def _noise(self, weights: list[Tensor], step: Tensor) -> dict[int, Tensor]:
        stddev, key = self.privacy.noise_multiplier * self.privacy.clip, keys.fold(self.key, step)
        return {
            i: ops.cast(stddev * _normal(keys.fold(key, i), trees.size(w)), w.dtype)
            for i, (variable, w) in enumerate(zip(self._variables, weights, strict=True))
            if id(variable) not in self.objective.fixed
        }

    def _at_once(
        self, total: Tree, at: WeightsByRole, rows: Tensor, real: Tensor, key: Tensor, step: Tensor
    ) -> Tree:
        """The total with a chunk's first `real` rows; None if the model or loss rule that out."""
        if self.objective.loss is not None:
            return None
        batch = self.batches.gathered(rows)._replace(count=real)
        if not (found := row_gradients.of_batch(self.objective.model, at, batch, key, step)):
            return None
        return self._added(total, [found[0].get(id(v)) for v in self._variables], found[1])

    def _row_by_row(
        self, total: Tree, at: WeightsByRole, rows: Tensor, real: Tensor, key: Tensor, step: Tensor
    ) -> Tree:
        def add_row(total: Tree, _: None, i: Tensor) -> Tree:
            alone = dataclasses.replace(self.objective, key=keys.fold(key, i))
            batch = self.batches.gathered(engine.take(rows, i)[None])
            (shared, local), _, sums = alone.gradient(at, batch, step, None)
            g = self._with_penalties([*shared, *local], at.shared + at.local, -1)
            return self._added(total, trees.map(lambda x: x[None], g), sums)

        return self.loop.repeat(add_row, total, real)

    def _added(self, total: Tree, g: list[Any], sums: Tree) -> Tree:
        """With the rows' gradients, each clipped. `g` has None where the loss does not reach."""
        reached = {i: g[i] for i in total[0] if g[i] is not None}
        squares = (ops.cast(row_gradients.squared_norms(x), "float32") for x in reached.values())
        factors = self.privacy.clip / ops.maximum(ops.sqrt(sum(squares)), self.privacy.clip)
        vectors = dict(total[0])
        for i, rows in reached.items():
            clipped = row_gradients.weighted_sum(rows, ops.cast(factors, vectors[i].dtype))
            vectors[i] += ops.reshape(clipped, (-1,))
        return vectors, trees.add(total[1], sums)

    def _with_penalties(self, g: list[Tensor], weights: list[Tensor], sign: int) -> list[Tensor]:
        """With the gradients of the weights' regularisers added, or taken away."""

        def one(g: Tensor, w: Tensor, penalty: Any) -> Tensor:
            if g is None or penalty is None:
                return g
            return g + sign * engine.gradient(lambda w: (penalty(w), None), w)[0]

        return [*map(one, g, weights, (v.regularizer for v in self._variables))]


def _normal(key: Tensor, size: int) -> Tensor:
    """Faster than `keys.normal`, which matters since the noise is half of a small step's time."""
    return normal_quantiles(keys.uniform(key, (size,)))
