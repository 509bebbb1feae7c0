"""Records the run of notebook 10 on one device, under that device's name.

python benchmarks/record.py
KERAS_BACKEND=jax python benchmarks/record.py --device GPU:0 --time-workloads
"""

import argparse
import re
from pathlib import Path

import workbench as wb

# isort: split
import numpy as np

FOLDER = Path(__file__).resolve().parents[1] / "data" / "runs" / "devices"
ROUNDS = 40


def model_fn():
    """Starts from NumPy's draws, since Keras's initialisers differ between back ends."""
    model = wb.models.digits_mlp(hidden=32, dropout=0.2)
    model.set_weights([np.random.uniform(-0.2, 0.2, w.shape) for w in model.get_weights()])
    return model


def record(folder, loop, **placing):
    train, test = wb.datasets.digits()
    clients = wb.data.dirichlet(train, num_clients=20, alpha=0.3, seed=0)
    process = wb.algorithms.build_weighted_fed_avg(
        model_fn, wb.optimizers.build_sgdm(0.2), loop=loop
    )
    options = {"clients_per_round": 10, "test_data": test, "progress": False, **placing}
    wb.train(process, clients, rounds=ROUNDS, **options)  # Compiles all that the run needs.
    run = wb.train(process, clients, rounds=ROUNDS, **options)
    hardware = re.sub(r"\((R|TM)\)", "", run.environment["hardware"])
    width = f"width {run.block_width}" if run.block_width else ""
    name = " ".join([run.environment["backend"], hardware, run.loop, width])
    path = folder / re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    run.save(path)
    last = run.history.iloc[-1]
    print(
        f"{path.name}: fingerprint {run.fingerprint}, test accuracy {last['test_accuracy']:.3f}, "
        f"median round {1000 * run.history['seconds'].median():.1f} ms"
    )


def time_workloads(loop, **placing):
    """The median round of each workload, and of `mlp` with 100 clients, on generated pixels."""
    import ours
    from workloads import WORKLOADS

    rng = np.random.default_rng(0)
    cases = [(workload, workload.cohort_size) for workload in WORKLOADS.values()]
    for workload, cohort in [*cases, (WORKLOADS["mlp"], 100)]:
        pixels = [
            (rng.random((n, 784), "float32"), rng.integers(10, size=n)) for n in workload.sizes
        ]
        run = wb.train(
            ours.fed_avg(workload.model, loop=loop),
            wb.data.from_clients(dict(enumerate(pixels))),
            rounds=10,
            clients_per_round=cohort,
            batch_size=workload.batch_size,
            progress=False,
            **placing,
        )
        median = 1000 * run.history["seconds"][1:].median()
        print(f"{workload.name}, {cohort} clients: {median:.1f} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", help="by default the first accelerator, or else the CPU")
    parser.add_argument("--loop", default="auto")
    parser.add_argument("--block-width", type=int, help="clients vectorised together, on JAX")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--time-workloads", action="store_true", help=time_workloads.__doc__)
    arguments = parser.parse_args()
    placing = {"devices": arguments.device, "block_width": arguments.block_width}
    record(arguments.folder, arguments.loop, **placing)
    if arguments.time_workloads:
        time_workloads(arguments.loop, **placing)


if __name__ == "__main__":
    main()
