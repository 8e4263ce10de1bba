"""The public functions take a path or a dict for a config, and their results have a `repr`."""

import inspect

import pytest

import ingest
from tests.support import NUMBERS, TOP, config_for, saved


@pytest.mark.parametrize("form", ["folder", "folder as text", "file", "file as text", "dict"])
def test_every_form_gives_the_same(marked, tmp_path, form):
    target = {
        "folder": marked,
        "file": saved(config_for(marked), tmp_path),
        "dict": {"mixture": {"datasets": [{"path": marked}]}},
    }[form.split()[0]]
    target = str(target) if form.endswith("text") else target
    assert len(ingest.dataset(target)) == ingest.describe(target)["frames"] == 300
    assert ingest.loader(target).replace(target).datasets[0]["frames"] == 300
    assert ingest.OpenMixture(target).with_config(target).describe()["frames"] == 300
    assert list(ingest.stats(target, tmp_path / "stats")["groups"]) == ["marked"]
    assert ingest.pooled_statistics(target)["action"]["count"] == 300
    assert ingest.pin_commits(target).mixture.names() == ["marked"]
    assert ingest.cache_usage(target)["frames"]["bytes"] == 0
    ingest.save_config(target, tmp_path / "again.yaml")
    assert ingest.load_config(tmp_path / "again.yaml") == ingest.as_config(target)


def test_no_public_function_takes_only_a_config_object():
    public = [getattr(ingest, name) for name in ingest.__all__]
    for module in (ingest.training, ingest.plots):
        public += [getattr(module, name) for name in module.__all__]
    signatures = {f.__name__: inspect.signature(f) for f in public if inspect.isfunction(f)}
    assert not [
        name
        for name, signature in signatures.items()
        if (parameter := signature.parameters.get("config"))
        and parameter.annotation in (ingest.Config, "ingest.Config")
    ]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("rnu.yaml", "Cannot read the config rnu.yaml: No such file"),
        ("no-such-folder", "Nothing exists at that path"),
        ("lerobot/pusht", "hf://"),
        (["a", "b"], "cannot be a list.*mixture.datasets"),
        (None, "cannot be None"),
        ("", "cannot be empty"),
        ("x" * 5000, "is no path"),
        ('{"train": {"model_args": {"token": "hunter22"}}}', "is no path"),
        ("a\0b", "is no path"),
        ("mixture:\n  storage_options: {secret_key: hunter22}", "is no path"),
        ({"path": "a"}, "path: unknown key"),
    ],
    ids=range(11),
)
def test_a_wrong_target_gets_a_plain_error(tmp_path, monkeypatch, target, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ingest.IngestError, match=message) as raised:
        ingest.loader(target)
    assert "hunter22" not in str(raised.value)


def keyed(api_key):
    return lambda values, rng: values


def test_reprs_say_what_is_there_and_hold_no_secret(marked):
    secrets = {
        "mixture.storage_options": {"secret_key": "hunter22"},
        "sample.transforms": [{"call": f"{__name__}:keyed", "args": {"api_key": "hunter22"}}],
        "train.model_args": {"token": "hunter22"},
    }
    config = config_for(marked, NUMBERS | {TOP: {}}, decode_workers=0, passes=2).replace(secrets)
    about = f"300 training frames of marked; state [3], actions [4, 3], {TOP} [3, 32, 96]>"
    assert repr(ingest.loader(config)) == f"<Loader: batches of 32, 2 passes per epoch; {about}"
    assert repr(ingest.dataset(config)) == f"<IndexedDataset: {about}"
    mixture = ingest.OpenMixture(config)
    assert repr(mixture) == f"<OpenMixture: {about}"
    with mixture.batches(format="numpy") as batches:
        next(batches)
        assert repr(batches) == f"<Batches: 32 samples so far, in batches of 32; {about}"
    assert "hunter22" not in f"{config!r} {config} {config._repr_html_()}"
    many = repr(ingest.dataset(config_for([marked] * 9, NUMBERS), split="all"))
    assert "2,700 frames of marked, marked-2" in many and "marked-6 and 3 more;" in many
