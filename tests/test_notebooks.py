import nbformat
import notebook_runner
import pytest

NOTEBOOKS = sorted((notebook_runner.ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_is_stored_with_clean_outputs_and_listed_in_the_index(path):
    notebook = nbformat.read(path, as_version=4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    notebook_runner.assert_clean(outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert "## Findings" in prose and "## Exercises" in prose
    assert f"({path.name})" in (path.parent / "README.md").read_text()


@pytest.mark.notebook
@each_notebook
def test_runs_with_its_solutions(path):
    """Its cells assert its claims, and the runner that each solution is marked correct."""
    notebook = notebook_runner.execute(path)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
