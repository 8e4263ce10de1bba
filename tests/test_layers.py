"""Imports point one way, and the trainer uses only public names."""

import graphlib
import re
import subprocess
import sys

import ingest
from tests.support import ROOT


def test_no_modules_import_each_other_in_a_circle():
    imports = {}
    for path in ROOT.glob("ingest/**/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        imports[module] = set(
            re.findall(r"^ *from (ingest\.[\w.]+) import", path.read_text(), re.M)
        )
    for module, used in imports.items():  # A package's own modules may import from beside them.
        used -= {module, module.rpartition(".")[0]}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_few_files_use_private_names():
    private = r"\bray[\w.]*\._\w|\b(?:dataset|context|executor|iterator|op)\._[a-z]"
    users = [p.name for p in ROOT.glob("ingest/**/*.py") if re.search(private, p.read_text())]
    assert set(users) <= {"internals.py", "ray_internals.py", "stats_leak.py"}


def test_the_loader_reads_no_setting_of_the_trainer():
    for path in ROOT.glob("ingest/**/*.py"):
        assert path.parent.name == "training" or "config.train." not in path.read_text(), path


def test_the_trainer_uses_only_public_names():
    for path in ROOT.glob("ingest/training/*.py"):
        assert set(re.findall(r"\bingest\.(\w+)", path.read_text())) <= set(ingest.__all__), path


def test_the_adapters_use_only_public_names():
    for path in ROOT.glob("ingest/trainers/**/*.py"):
        used = set(re.findall(r"(?<!--)\bingest\.(\w+)", path.read_text()))
        assert used <= {*ingest.__all__, "trainers"}, path


def test_a_loader_imports_no_library_for_plots_or_logs():
    script = "import sys, ingest.trainers.lerobot.adapter, ingest.graph.execution\n"
    script += "import ingest.samples.cameras.decoding\n"
    script += "ingest.loader, ingest.dataset, ingest.describe; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"matplotlib", "tensorboardX", "tensorboard", "torchcodec"} & set(loaded)
