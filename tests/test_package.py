import ast
import subprocess
import sys
from pathlib import Path

import pytest

import workbench as wb

PACKAGE = Path(wb.__file__).parent
LEVELS = {
    "runtime": 0,
    "data": 0,
    "loops": 1,
    "aggregators": 1,
    "optimizers": 1,
    "algorithms": 2,
    "experiments": 3,
    "views": 4,
}


def test_importing_prints_nothing_and_starts_nothing():
    code = "import sys, workbench; sys.exit('keras' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_every_public_name_loads():
    assert all(getattr(wb, name) is not None for name in wb.__all__)
    with pytest.raises(AttributeError, match="nothing"):
        _ = wb.nothing


@pytest.mark.parametrize("layer", LEVELS)
def test_imports_point_one_way(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("workbench."):
                target = node.module.split(".")[1]
                assert LEVELS.get(target, 0) <= LEVELS[layer], f"{path.name} imports {node.module}"
