"""`check --write` changes only what it has to, and what `check` prints can replace the config."""

import json
import re

import pytest

import ingest
from ingest.config.changes import changes_between
from ingest.config.yaml_text import parse_yaml
from ingest.jobs.check.config_file import rewrite
from tests.jobs.support import WITHOUT_RAY
from tests.support import command_here, data_file, edit_column, write_marked

CONFIG = """\
# Café data.
mixture:
  datasets:
    - path: late   # wall clock

    # The good one.
    - {path: good, drop_first: 1}
sample:
  streams:
    observation.images.top: {}
    action: {horizon: 2}
"""
DATASETS = "mixture:\n  datasets:\n"
STREAMS = "mixture: {datasets: [{path: a}]}\nsample:\n  streams:\n"
# Each is a file, the settings to change, and the file afterwards if its spelling matters.
EDITS = {
    "comments stay with what follows": (
        DATASETS + "  - path: a\n    sources:\n      x: y  # eol\n\n  # b\n  - path: 'b'\n",
        {"mixture.datasets.0.tolerance_s": 0.1, "mixture.datasets.0.align": "row"},
        DATASETS + "  - path: a\n    sources:\n      x: y  # eol\n    tolerance_s: 0.1\n"
        "    align: row\n\n  # b\n  - path: 'b'\n",
    ),
    "comments after a flow value": (
        DATASETS + "    - path: a\n      sources: {x: y}\n\n    # b\n    - path: b\n",
        {"mixture.datasets.0.align": "row"},
        DATASETS + "    - path: a\n      sources: {x: y}\n      align: row\n\n    # b\n"
        "    - path: b\n",
    ),
    "an alternative stays below its setting": (
        DATASETS + "    - path: a\n      # Or: path: c\n    # b\n    - path: b\n",
        {"mixture.datasets.0.align": "row"},
        DATASETS + "    - path: a\n      # Or: path: c\n      align: row\n    # b\n    - path: b\n",
    ),
    "spelling and a header": (
        "# top\n---\nmixture:\n    where:   ~\n    datasets:\n        - path: 2024-01-05\n"
        "loader: { shuffle: True, seed: 010 }",
        {"mixture.datasets.0.align": "row"},
        "# top\n---\nmixture:\n    where:   ~\n    datasets:\n        - path: 2024-01-05\n"
        "          align: row\nloader: { shuffle: True, seed: 010 }\n",
    ),
    "a list keeps its comments": (
        DATASETS + "    - path: a\n      exclude_episodes:\n        - 7  # dropped\n# end\n",
        {"mixture.datasets.0.exclude_episodes": [2, 7]},
        DATASETS + "    - path: a\n      exclude_episodes:\n        - 7  # dropped\n"
        "        - 2\n# end\n",
    ),
    "an anchor's other users do not change": (
        DATASETS + "    - &base\n      path: a  # first\n    - <<: *base\n      path: b  # b\n",
        {"mixture.datasets.0.align": "row", "mixture.datasets.0.tolerance_s": 0.1},
        DATASETS + "    - &base\n      path: a  # first\n      tolerance_s: 0.1\n      align: row\n"
        "    - <<: *base\n      path: b  # b\n      tolerance_s: null\n      align: timestamp\n",
    ),
    "a merge is overridden": (
        DATASETS + "    - &base {path: a, tolerance_s: 0.01, sources: {x: y}}\n"
        "    - <<: *base\n      path: b\n",
        {"mixture.datasets.1.tolerance_s": 0.2, "mixture.datasets.1.sources.z": "w"},
        None,
    ),
    "an alias is replaced": (
        STREAMS + "    a: &cam {fit: crop}\n    b: *cam  # b\n",
        {"sample.streams.b.size": [8, 8]},
        None,
    ),
    "an anchor is changed, and not its alias": (
        STREAMS + "    a: &cam\n      fit: crop  # a\n    b: *cam\n",
        {"sample.streams.a.size": [8, 8]},
        None,
    ),
    "a shared list": (
        DATASETS + "    - {path: a, exclude_episodes: &bad [1]}\n"
        "    - {path: b, exclude_episodes: *bad}\n",
        {"mixture.datasets.0.exclude_episodes": [1, 2]},
        None,
    ),
    "a stream is removed": (
        STREAMS + "    a:\n    b:  # lost\n      fit: crop  # why\n    # about c\n    c: {}\n",
        {"sample.streams": {"a": {"pad_to": 4}, "c": {}}},
        None,
    ),
    "new sections": (
        DATASETS + "    - path: a\n      frame_ranges: {3: [[0, 2]]}\n# end\n",
        {
            "sample.streams": {"observation.state": {}, "no: #": {"size": [8, 8]}},
            "mixture.datasets.0.frame_ranges": {3: [[0, 2]], 4: [[1, 5]]},
        },
        None,
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit(name, tmp_path):
    before, settings, after = EDITS[name]
    (file := tmp_path / "mix.yaml").write_text(before)
    wanted = ingest.load_config(file).replace(settings)
    rewrite(file, changes_between(ingest.load_config(file), wanted))
    text = file.read_text()
    if after:
        assert text == after
    else:
        assert ingest.load_config(file).model_dump() == wanted.model_dump()
    for comment in re.findall(r"#.*", before):
        assert text.count(comment) == before.count(comment)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("write")
    write_marked(folder / "good", [5, 5])
    late = write_marked(folder / "late", [5, 5])
    edit_column(data_file(late), "timestamp", lambda times: [t + 0.5 for t in times])
    return folder


@pytest.fixture
def file(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("good", "late"):
        (tmp_path / name).symlink_to(folder / name)
    (file := tmp_path / "mix.yaml").write_text(CONFIG)
    return file


def fixed(text=CONFIG):
    return text.replace("clock\n", "clock\n      align: row\n")


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_the_file_keeps_its_form_and_a_second_run_changes_nothing(file, encoding, newline):
    file.write_bytes(CONFIG.replace("\n", newline).encode(encoding))
    file.chmod(0o600)
    (link := file.with_name("link.yaml")).symlink_to(file)
    result = command_here("check", link, "--write")
    assert result.exit_code == 0 and result.stdout.splitlines()[-1] == f"ingest train {link}"
    assert file.read_bytes() == fixed().replace("\n", newline).encode(encoding)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    inode = file.stat().st_ino
    assert "is unchanged" in command_here("check", link, "--write").stdout
    assert file.stat().st_ino == inode


def test_json_stays_json(file):
    (file := file.with_suffix(".json")).write_text(json.dumps(parse_yaml(CONFIG), indent=4))
    assert command_here("check", file, "--write").exit_code == 0
    assert file.read_text() == json.dumps(parse_yaml(fixed()), indent=4)


def test_overrides_and_secrets_stay_out(file):
    overrides = [WITHOUT_RAY, "mixture.storage_options.secret_key=hunter22"]
    overrides += ["sample.streams.action.horizon=3", "mixture.datasets.0.drop_last=1"]
    result = json.loads(command_here("check", file, *overrides, "--json").stdout)
    assert parse_yaml(result["suggestion"]) == parse_yaml(fixed())
    assert result["next"].endswith("drop_last=1 --write") and "hunter22" not in json.dumps(result)
    assert command_here("check", file, *overrides, "--write").exit_code == 0
    assert file.read_text() == fixed()


def test_the_files_own_secrets_are_kept_and_not_printed(file):
    text = CONFIG.replace("mixture:\n", "mixture:\n  storage_options: {token: hunter22}\n")
    file.write_text(text)
    printed = command_here("check", file).stdout + command_here("check", file, "--write").stdout
    assert "hunter22" not in printed and "Keep yours in mixture.storage_options.token" in printed
    assert file.read_text() == fixed(text)


@pytest.mark.parametrize(
    "override",
    [
        "mixture.datasets.1.path=late",
        "sample.streams.x.source=action",
        "mixture.datasets.0.align=timestamp",
    ],
)
def test_an_override_that_the_fixes_depend_on_is_refused(file, override):
    with pytest.raises(ingest.ConfigError, match=r"Put th.* into"):
        command_here("check", file, override, "--write")
    assert file.read_text() == CONFIG
    result = json.loads(command_here("check", file, override, "--json").stdout)
    assert result["next"] == "ingest check run.yaml"
    assert ingest.check(parse_yaml(result["suggestion"])).usable


def test_a_dataset_is_no_file_to_write(file):
    with pytest.raises(ingest.ConfigError, match=r"is a dataset.*ingest init"):
        command_here("check", "late", "--write")
