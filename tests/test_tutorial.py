import os

import pytest

from support import ROOT, close


@pytest.mark.slow
def test_the_tutorial_nears_the_optimum_and_draws_each_step():
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=600).execute(env=kernel_environment())
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 5
    (printed,) = (output.text for output in outputs if output.get("name") == "stdout")
    reached, best = map(float, printed.split("of"))
    close(best, 7.799360, 1e-5)
    assert 0.98 * best < reached < best and "True" in [output.get("data", {}).get("text/plain") for output in outputs]


def kernel_environment():
    """Without a Matplotlib backend of the tests' choosing, so that pictures show inline."""
    return {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
