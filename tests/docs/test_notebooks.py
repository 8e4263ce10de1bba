"""The notebooks run in a real kernel: the first at its defaults, the others without workers."""

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

from tests.docs.support import needs_ray
from tests.support import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
NO_WORKERS = "from tests.docs.support import default_to_no_workers; default_to_no_workers()"
NO_RAY = "import sys; assert 'ray' not in sys.modules"
RUNNING = """
import ray
from tests.support import wait_until
ours = ("MapWorker", "RayTrainWorker", "TrainController", "SplitCoordinator", "DatasetManager")
def running(names=ours):
    actors = ray._private.state.actors(job_id=ray.get_runtime_context().job_id).values()
    return [a for a in actors if a["ActorClassName"].startswith(names) and a["State"] != "DEAD"]
"""
# The first batch needs no workers, so the notebook's own cells may end before they have any.
WITH_WORKERS = """
with ingest.batches(ingest.stream(config), config) as batches:
    next(batches)
    wait_until(lambda: running("MapWorker"), 120)
"""
# Workers that were still starting end once they are up, which a busy machine can delay by a minute.
NO_ACTORS_LEFT = "wait_until(lambda: not running(), 170)"


def run(path, folder, last_cell):
    """Runs a notebook and then `last_cell`, and checks that it shows a figure and a table."""
    book = nbformat.read(path, 4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in book.cells)
    if path == NOTEBOOKS[0]:  # Users run a cell twice.
        (source,) = (
            c.source for c in book.cells if c.cell_type == "code" and ".stream(" in c.source
        )
        book.cells.append(new_code_cell(source))
    else:
        book.cells.insert(0, new_code_cell(NO_WORKERS))
    book.cells.append(new_code_cell(last_cell))
    NotebookClient(book, timeout=300, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", ())]
    assert {"image/png", "text/html"} <= {kind for out in outputs for kind in out.get("data", ())}


def notebooks(with_ray):
    paths = [path for path in NOTEBOOKS if needs_ray(path.read_text()) == with_ray]
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


@notebooks(with_ray=True)
def test_a_notebook_runs_and_leaves_no_actor(path, tmp_path, cluster):
    with_workers = WITH_WORKERS if path == NOTEBOOKS[0] else ""
    run(path, tmp_path, RUNNING + with_workers + NO_ACTORS_LEFT)


@pytest.mark.slow
@notebooks(with_ray=False)
def test_a_notebook_runs_without_ray(path, tmp_path):
    trains = "training.run" in path.read_text()  # That imports Ray, to look for a cluster.
    run(path, tmp_path, "assert not ingest.has_cluster()" if trains else NO_RAY)
