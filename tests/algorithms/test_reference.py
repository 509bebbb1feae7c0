"""Against the values that TensorFlow Federated 0.87 computes."""

import pytest
from problems import LOOPS, REFERENCE, assert_matches_reference, reference_optimizers, tanh_model

import workbench as wb

PLAIN = [case for case in REFERENCE["cases"] if case["model_aggregator"] is None]


@pytest.mark.parametrize(
    "loop", [pytest.param(n, marks=[pytest.mark.slow] * (n != "while")) for n in LOOPS]
)
@pytest.mark.parametrize("case", PLAIN, ids=lambda case: case["build"].removeprefix("build_"))
def test_matches_tff(case, loop):
    build = getattr(wb.algorithms, case["build"])
    assert_matches_reference(build(tanh_model, loop=loop, **reference_optimizers(case)), case)
