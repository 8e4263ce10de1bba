"""The manual's code runs, its configs load, and its links and names are real."""

import re
import shutil
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

import ingest
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
HAVE_TESTS_OF_THEIR_OWN = "tutorial", "add-a-format"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if blocks(p, language)], ids=lambda p: p.stem
    )


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    shutil.copy(ingest.write_demo(folder), folder / "run.yaml")
    (folder / "my-dataset").symlink_to(folder / "dataset")
    return folder


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if blocks(p, "python") and p.stem not in HAVE_TESTS_OF_THEIR_OWN],
    ids=lambda p: p.stem,
)
def test_the_code_runs(page, workplace, cluster, monkeypatch, capsys):
    monkeypatch.chdir(workplace)
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(block, names)
    checks_itself = any("assert " in block for block in blocks(page, "python"))
    assert checks_itself or capsys.readouterr().out, (
        "The page's code neither checks nor shows anything."
    )


@pages_with("yaml")
def test_the_configs_load(page):
    for block in blocks(page, "yaml"):
        tree = {"mixture": {"datasets": [{"path": "a"}]}} | YAML(typ="safe", pure=True).load(block)
        assert ingest.parse_config(tree).mixture.datasets


def test_the_tutorial_leads_to_a_checkpoint(tmp_path, cluster):
    """Its blocks are run in order: Python as a script, YAML as its file, and the rest by bash."""
    text = (ROOT / "docs/tutorial.md").read_text()
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if language == "yaml":
            (tmp_path / "run.yaml").write_text(block)
            continue
        line = [sys.executable, "-c", block] if language == "python" else ["bash", "-ec", block]
        result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    assert (tmp_path / "runs/first/checkpoints/step-00000030/state.json").exists()


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
                ]


def test_every_public_name_exists_and_is_described():
    text = (ROOT / "docs/reference/api.md").read_text()
    for name in ingest.__all__:
        assert getattr(ingest, name) and re.search(rf"[`.]{name}\b", text), name
