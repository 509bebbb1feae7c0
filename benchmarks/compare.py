"""Times `wb.train` beside FedJAX, pfl and TFF, each in a process of its own, alternating.

    benchmarks/peers/install.sh PEERS
    python benchmarks/compare.py PEERS

Prints the table of docs/performance.md, and writes its chart and the raw figures.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
from workloads import WORKLOADS

import workbench as wb

HERE = Path(__file__).parent
PEERS = ("fedjax", "pfl", "tff")
ROUNDS = {"logreg": 12, "mlp": 12, "ragged": 20, "cnn": 6}


def measure(name, workload, environments):
    python, script = sys.executable, HERE / "ours.py"
    if name != "workbench":
        python, script = environments / name / "bin" / "python", HERE / "peers" / f"{name}.py"
    command = [python, script, workload, "--rounds", str(ROUNDS[workload])]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": str(HERE)}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{name} failed on {workload}:\n{done.stderr[-2000:]}")
    result = json.loads(
        next(line for line in done.stdout.splitlines() if line.startswith('{"peer'))
    )
    print(result, file=sys.stderr)
    return {**result, "peer": name}


def summary(results):
    """Medians over the repeats, and each round's time relative to ours."""
    table = results.groupby(["workload", "peer"], sort=False).median(numeric_only=True)
    ours = table.median_round_s.xs("workbench", level="peer")
    return table.assign(relative=table.median_round_s.div(ours, level="workload"))


def chart(table):
    workloads = table.index.unique("workload")
    figure, axes = wb.views.figure(len(workloads), size=(2.8, 2.2), squeeze=False)
    for ax, workload in zip(axes[0], workloads, strict=True):
        times = 1000 * table.median_round_s[workload][::-1]
        colors = [wb.views.PALETTE[0 if name == "workbench" else -1] for name in times.index]
        ax.bar_label(ax.barh(times.index, times, color=colors), fmt="%.0f", padding=2)
        ax.set(title=workload, xlabel="median round (ms)", xlim=(0, 1.25 * times.max()))
    return figure


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("environments", type=Path, help="the folder that install.sh filled")
    parser.add_argument("--workloads", nargs="+", default=list(ROUNDS), choices=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=HERE.parent / "docs" / "performance")
    args = parser.parse_args()
    if missing := [name for name in PEERS if not (args.environments / name).is_dir()]:
        parser.error(
            f"{missing} are not installed: run benchmarks/peers/install.sh {args.environments}"
        )
    results = pd.DataFrame(
        measure(name, workload, args.environments)
        for workload in args.workloads
        for _ in range(args.repeats)
        for name in ("workbench", *PEERS)
    )
    results.to_csv(args.out.with_suffix(".csv"), index=False)
    table = summary(results)
    chart(table).savefig(args.out.with_suffix(".png"), dpi=100)
    print(table.round(4).to_string())


if __name__ == "__main__":
    main()
