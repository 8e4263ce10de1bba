"""Imports point one way, and the trainer uses only public names."""

import graphlib
import re
import subprocess
import sys

import ingest
from tests.support import ROOT

ORDER = "arrays errors aloha augment limits hashing config cache formats sources catalog plan read "
ORDER += "values decode write sync blocks runtime graph delivery figures plots jobs training "
ORDER += "trainers commands"


def test_imports_point_down_and_few_rooms_import_ray():
    rooms = ORDER.split()
    for path in ROOT.glob("ingest/**/*.py"):
        room, text = (
            path.relative_to(ROOT / "ingest").parts[0].removesuffix(".py"),
            path.read_text(),
        )
        if not room.startswith("__"):
            for used in re.findall(r"^\s*from ingest(?:\.| import )(\w+)", text, re.M):
                assert rooms.index(used) <= rooms.index(room), (path, used)
        knows_ray = room in ("runtime", "graph", "training") or path.name == "from_ray.py"
        assert knows_ray or not re.search(r"^\s*(import|from) ray\b", text, re.M), path
        # An adapter imports its trainer only inside functions.
        indent = "" if room == "trainers" else " *"
        trainers = "lerobot|openpi|opentau|datasets|train"
        if path.name != "lerobot_steps.py":  # Only LeRobot imports it, to load a checkpoint.
            assert not re.search(rf"^{indent}(import|from) ({trainers})\b", text, re.M), path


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
    assert set(users) <= {"opentau_samples.py", "ray_internals.py", "stats_leak.py"}


def test_the_loader_reads_no_setting_of_the_trainer():
    for path in ROOT.glob("ingest/**/*.py"):
        assert path.parent.name == "training" or "config.train." not in path.read_text(), path


def test_the_trainer_uses_only_public_names():
    for path in ROOT.glob("ingest/training/*.py"):
        assert set(re.findall(r"\bingest\.(\w+)", path.read_text())) <= set(ingest.__all__), path


def test_the_adapters_use_only_public_names():
    for path in ROOT.glob("ingest/trainers/*.py"):
        used = set(re.findall(r"(?<!--)\bingest\.(\w+)", path.read_text()))
        assert used <= {*ingest.__all__, "trainers"}, path


def test_a_loader_imports_no_library_for_plots_or_logs():
    script = "import sys, ingest.trainers.lerobot, ingest.graph.execution, ingest.decode.cameras\n"
    script += "ingest.loader, ingest.dataset, ingest.describe; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"matplotlib", "tensorboardX", "tensorboard", "torchcodec"} & set(loaded)
