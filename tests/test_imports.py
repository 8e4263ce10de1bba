"""What the source imports and uses. `make lint` checks the layers and private names."""

import ast
import graphlib
import importlib
import subprocess
import sys

import grimp
import pytest

import ingest
from tests.support import ROOT


def attribute_uses(*packages):
    """Yields (file, object, attribute) for each `object.attribute` in packages of `ingest`."""
    for package in packages:
        paths = list((ROOT / "ingest" / package).rglob("*.py"))
        assert paths, package
        for path in paths:
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Attribute):
                    owner = getattr(node.value, "id", None) or getattr(node.value, "attr", "")
                    yield path, owner, node.attr


def modules_loaded_by(code):
    line = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    return set(subprocess.check_output(line, text=True).split())


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("ingest", cache_dir=None)
    # The root package names the public objects, but imports each only on first use.
    imports = {m: graph.find_modules_directly_imported_by(m) - {"ingest"} for m in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_the_loader_reads_no_setting_of_the_built_in_trainer():
    uses = attribute_uses("storage", "video", "datasets", "catalog", "plan", "statistics")
    uses = [*uses, *attribute_uses("samples", "delivery", "graph", "jobs", "trainers")]
    uses = [use for use in uses if use[0].parent.name != "init"]  # It writes that section.
    assert not [path for path, owner, name in uses if owner.endswith("config") and name == "train"]


@pytest.mark.parametrize("package", ["training", "trainers"])
def test_only_public_names_of_ingest_are_used_by(package):
    used = {name for _, owner, name in attribute_uses(package) if owner == "ingest"}
    assert used and used <= set(ingest.__all__)


def test_the_command_line_loads_no_heavy_library():
    loaded = modules_loaded_by("import ingest.cli.main, train.__main__")
    assert not {"ray", "torch", "numpy", "pyarrow"} & loaded


@pytest.mark.slow
def test_a_loader_loads_no_library_for_plots_or_logs():
    loaded = modules_loaded_by(
        "import ingest.trainers.lerobot.adapter, ingest.graph.execution\n"
        "import ingest.samples.cameras.decoding\n"
        "ingest.loader, ingest.dataset, ingest.describe"
    )
    assert not {"matplotlib", "tensorboardX", "tensorboard", "torchcodec"} & loaded


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/bench/[a-z]*.py")), ids=lambda p: p.stem)
def test_a_benchmark_can_be_imported(path):
    """Its functions' imports from `ingest` are tried too, since no other test runs them."""
    if not path.stem.endswith("_entry"):  # Those run in a trainer's environment.
        importlib.import_module(f"tests.bench.{path.stem}")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ingest"):
            exec(ast.unparse(node), {})
