import copy

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT

NO_ACTORS_LEFT = """
import ray
from tests.support import wait_until
ours = ("MapWorker", "RayTrainWorker", "TrainController", "SplitCoordinator", "DatasetManager")
def left():
    actors = ray._private.state.actors(job_id=ray.get_runtime_context().job_id).values()
    return [a for a in actors if a["State"] != "DEAD" and a["ActorClassName"].startswith(ours)]
wait_until(lambda: not left(), 30)
"""


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_draws_and_leaks_no_actor(path, tmp_path, cluster):
    book = nbformat.read(path, 4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in book.cells)
    if path.name.startswith("1"):
        (again,) = (copy.deepcopy(cell) for cell in book.cells if "ingest.stream(" in cell.source)
        book.cells.append(nbformat.from_dict(again | {"id": "again"}))
    book.cells.append(nbformat.v4.new_code_cell(NO_ACTORS_LEFT))
    NotebookClient(book, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = {
        kind for c in book.cells for out in c.get("outputs", ()) for kind in out.get("data", ())
    }
    assert {"image/png", "text/html"} <= shown
