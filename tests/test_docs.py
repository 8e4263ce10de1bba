"""The manual's code runs, its configs load, and its links and names are real."""

import re
import shutil

import pytest
from ruamel.yaml import YAML

import ingest
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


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


@pages_with("python")
def test_the_code_runs(page, workplace, cluster, monkeypatch):
    monkeypatch.chdir(workplace)
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(block, names)
    assert len(names) > 2


@pages_with("yaml")
def test_the_configs_load(page):
    for block in blocks(page, "yaml"):
        tree = {"mixture": {"datasets": [{"path": "a"}]}} | YAML(typ="safe", pure=True).load(block)
        assert ingest.parse_config(tree).mixture.datasets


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
    text = (ROOT / "docs/api.md").read_text()
    for name in ingest.__all__:
        assert getattr(ingest, name) and re.search(rf"[`.]{name}\b", text), name
