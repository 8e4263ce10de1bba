"""The manual's code runs, its configs load, and its links and names are real."""

import ast
import re
import shutil

import pytest
from ruamel.yaml import YAML

import ingest
from tests.docs.support import blocks, default_to_no_workers, needs_ray
from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
TESTED_SEPARATELY = "tutorial", "add-a-format"


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def name_of(page):
    return page.stem


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return ingest.write_demo(tmp_path_factory.mktemp("demo"))


class CountAssertions(ast.NodeTransformer):
    """Makes each `assert` first append its line number to the global list `_asserted`."""

    def visit_Assert(self, node):
        return [*ast.parse(f"_asserted.append({node.lineno})").body, node]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.ray] * needs_ray("".join(blocks(page, "python"))))
        for page in pages_with("python")
        if page.stem not in TESTED_SEPARATELY
    ],
    ids=name_of,
)
def test_the_code_runs_and_checks_or_prints(page, demo, tmp_path, monkeypatch, capsys, request):
    """The blocks run in order, in a folder that has the demo as run.yaml and my-dataset."""
    if request.node.get_closest_marker("ray"):
        request.getfixturevalue("cluster")
    else:
        monkeypatch.setattr("ray.init", lambda **_: pytest.fail("The page has started Ray."))
    default_to_no_workers(monkeypatch.setattr)
    shutil.copy(demo, tmp_path / "run.yaml")
    (tmp_path / "my-dataset").symlink_to(demo.with_name("dataset"))
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    names = {"__name__": "__main__", "_asserted": []}
    for number, block in enumerate(blocks(page, "python"), 1):
        tree = CountAssertions().visit(ast.parse(block))
        exec(compile(tree, f"{page.name}, block {number}", "exec"), names)
    assert names["_asserted"] or capsys.readouterr().out, "No assert and no print was reached."


@pytest.mark.parametrize("page", pages_with("yaml"), ids=name_of)
def test_the_configs_load(page):
    for block in blocks(page, "yaml"):
        tree = {"mixture": {"datasets": [{"path": "a"}]}} | YAML(typ="safe", pure=True).load(block)
        assert ingest.parse_config(tree).mixture.datasets


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """Returns the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_lead_somewhere():
    links = [
        (link, source)
        for source in [*PAGES, *ROOT.glob("notebooks/*.ipynb")]
        for link in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(source))
    ]
    assert links and not [pair for pair in links if not leads_somewhere(*pair)]


def test_the_pages_that_the_source_and_its_messages_name_exist():
    patterns = "ingest/**/*.py", "train/**/*.py", "train/**/*.yaml", "cluster/*", "tests/bench/*.py"
    named = {
        (link, path.relative_to(ROOT))
        for pattern in patterns
        for path in ROOT.glob(pattern)
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text())
    }
    assert named and not [pair for pair in named if not leads_somewhere(pair[0], PAGES[0])]


def test_every_public_name_exists_and_is_described():
    text = (ROOT / "docs/reference/api.md").read_text()
    for name in ingest.__all__:
        assert getattr(ingest, name) and re.search(rf"[`.]{name}\b", text), name
