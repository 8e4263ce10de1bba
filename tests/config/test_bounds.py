"""A config past a limit of size or depth is refused, and never expanded."""

import pytest

import ingest
from ingest.config import limits

DATASETS = "mixture: {datasets: [{path: a}]}\n"


def aliases(template):
    lines = ["a0: &a0 {x: 1, y: 2}"]
    for level in range(1, 11):
        lines.append(f"a{level}: &a{level} " + template % ", ".join([f"*a{level - 1}"] * 10))
    return "{" + ", ".join(lines) + "}"


@pytest.mark.parametrize("as_override", [False, True])
@pytest.mark.parametrize(
    ("value", "words"),
    [
        (aliases("[%s]"), "aliases repeat over"),
        (aliases("{<<: [%s]}"), "aliases repeat over"),
        ("&a {self: *a}", "alias contains itself"),
        ("[" * 40 + "]" * 40, "levels deep"),
        ("[" * 600 + "]" * 600, "levels deep"),
    ],
    ids=["aliases", "merge keys", "a cycle", "deep", "deeper than the stack"],
)
def test_yaml(tmp_path, value, words, as_override):
    file = tmp_path / "run.yaml"
    file.write_text(DATASETS + ("" if as_override else f"train: {{model_args: {value}}}"))
    with pytest.raises(ingest.ConfigError, match=words):
        ingest.load_config(file, [f"train.model_args={value if as_override else {}}"])


def test_deep_json_keys_and_dicts(tmp_path):
    (file := tmp_path / "run.json").write_text("[" * 100_000 + "]" * 100_000)
    tree, cycle = {"mixture": {"datasets": [{"path": "a"}]}}, {}
    cycle["self"] = cycle
    for attempt in (
        lambda: ingest.load_config(file),
        lambda: ingest.parse_config(tree, ["train.model_args" + ".a" * 2000 + "=1"]),
        lambda: ingest.parse_config(tree | {"train": {"model_args": cycle}}),
    ):
        with pytest.raises(ingest.ConfigError, match="levels deep"):
            attempt()


def test_too_many_bytes_or_values(tmp_path):
    (file := tmp_path / "run.yaml").write_bytes(b"#" * (limits.CONFIG_BYTES + 1))
    with pytest.raises(ingest.ConfigError, match="over the limit of 32 MiB"):
        ingest.load_config(file)
    with pytest.raises(ingest.ConfigError, match="over 5,000,000 values"):
        ingest.parse_config({"train": {"model_args": {"a": [[[0] * 1000] * 1000] * 1000}}})


def test_ordinary_aliases_and_merge_keys(tmp_path):
    entries = "[&a {path: a, episodes: &e [1, 2]}, {<<: *a, path: b}, {path: c, episodes: *e}]"
    (file := tmp_path / "run.yaml").write_text(f"mixture: {{datasets: {entries}}}")
    datasets = ingest.load_config(file, ["mixture.datasets.0.episodes.0=5"]).mixture.datasets
    assert [(d.path, d.episodes) for d in datasets] == [("a", (5, 2)), ("b", (1, 2)), ("c", (1, 2))]
