"""Each notebook's first widget answers to its controls, in real JupyterLab."""

import re
from pathlib import Path

import nbformat
import pytest
from jupyter_driver import nudge

pytestmark = [pytest.mark.browser, pytest.mark.slow]

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
WIDGET = re.compile(r"\b(interact|interactive|explorer)\(|@(ipywidgets\.)?interact\b")
CONTROLS = (".noUi-handle", "select", ".widget-toggle-button:not(.mod-active)", "[type=checkbox]")
PICTURES = "[...output.querySelectorAll('.jupyter-widgets img')].filter(img => img.naturalWidth)"


def cells_to_first_widget(path):
    code = [c.source for c in nbformat.read(path, as_version=4).cells if c.cell_type == "code"]
    return next((code[: i + 1] for i, source in enumerate(code) if WIDGET.search(source)), [])


def move(control):
    if control.get_attribute("role") == "slider":
        nudge(control)
    elif options := control.locator("option").count():
        control.select_option(index=(control.evaluate("menu => menu.selectedIndex") + 1) % options)
    else:
        control.click()


def redrawn_differently(lab, output, control):
    """Moves a control, waits for the next drawing, and says whether it is another picture."""
    handle = output.element_handle()
    lab.until(f"output => {PICTURES}.length", handle)
    before = output.evaluate(f"output => {PICTURES}.map(img => img.dataset.seen = img.src)")
    move(control)
    drawn = lab.page.wait_for_function(
        f"output => {PICTURES}.find(img => img.dataset.seen !== img.src)?.src",
        arg=handle,
        polling=100,
    )
    return drawn.json_value() not in before


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(NOTEBOOKS.glob("*.ipynb")) if cells_to_first_widget(path)],
    ids=lambda path: path.stem,
)
def test_a_control_changes_the_picture(lab, path):
    output = lab.run(cells_to_first_widget(path))
    output.locator(", ".join(f"{kind}:visible" for kind in CONTROLS)).first.wait_for()
    controls = [c for kind in CONTROLS for c in output.locator(f"{kind}:visible").all()]
    # Some controls are there to show that they change nothing, so the next one gets its turn.
    assert any(redrawn_differently(lab, output, control) for control in controls)
    assert output.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0
