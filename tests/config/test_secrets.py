"""No config, message or error shows a secret. Every secret here has a mark in it.

tests/end_to_end/test_object_storage.py checks what the commands print and write.
"""

import pytest

import ingest
from ingest.augment import ColorJitter
from ingest.storage.files import Store
from tests.support import config_for, saved

MARK = "m4rk3d"
SECRETS = {
    "mixture": {
        "storage_options": {"region": "us-east-1", "secret_key": f"{MARK}-1"},
        "datasets": [{"path": "d", "storage_options": {"token": f"{MARK}-2", "new": f"{MARK}-3"}}],
    },
    "loader": {
        "runtime_env": {
            "env_vars": {"HF_TOKEN": f"{MARK}-4", "TOKENIZERS_PARALLELISM": "false"},
            "pip": [f"git+https://me:{MARK}-5@127.0.0.1/x.git", "git+ssh://git@127.0.0.1/y.git"],
        }
    },
    "train": {"model_args": {"wandb_api_key": f"{MARK}-6", "image_key": "top"}},
}


def test_a_config_is_shown_and_shared_without_them(tmp_path):
    config = ingest.parse_config(SECRETS)
    public = config.without_secrets()
    assert MARK not in f"{config!r} {config} {config._repr_html_()} {public.model_dump_json()}"
    assert len(config.secret_settings()) == 6
    assert public.mixture.storage_options == {"region": "us-east-1"}
    assert public.train.model_args == {"image_key": "top"}
    assert public.loader.runtime_env == {
        "env_vars": {"TOKENIZERS_PARALLELISM": "false"},
        "pip": ["git+https://127.0.0.1/x.git", "git+ssh://git@127.0.0.1/y.git"],
    }
    path = saved(config, tmp_path)  # The user asks for this file, to load it again.
    assert ingest.load_config(path) == config and path.stat().st_mode & 0o077 == 0


def test_a_transform_that_is_a_dataclass_is_kept():
    config = ingest.parse_config(SECRETS | {"sample": {"transforms": [ColorJitter()]}})
    assert config.without_secrets().sample.transforms == (ColorJitter(),)
    assert ingest.parse_config(config, ["loader.seed=1"]).sample == config.sample
    assert "ColorJitter" in config._repr_html_()


@pytest.mark.parametrize(
    "text",
    [
        "mixture: {datasets: [{path: d}], storage_options: {secret_key: MARK, secret_key: MARK}}",
        "mixture: {datasets: [{path: d}], storage_options: {secret_key: MARK]}",
        "mixture: {datasets: [{path: d}], storage_options: {secret_key: *MARK}}",
        "mixture: {datasets: [{path: d}], storage_options: {secret_key: !MARK x}}",
        'mixture:\n  storage_options:\n    secret_key: "MARK\n',
        "mixture: {datasets: [{path: d}], storage_options: secret_key=MARK}",
        "mixture: {datasets: [{path: d}], storage_options: [MARK]}",
        "mixture: {datasets: [{path: d}], secret_key: MARK}",
        "mixture: {datasets: [{path: d}], secret_key:MARK}",
        "mixture: [{storage_options: {secret_key: MARK}}]",
        "mixture: {datasets: [{path: 's3://me:MARK/x@bucket/d'}]}",
        "mixture: {datasets: [{path: 's3://bucket/d?secret_key=MARK'}]}",
        "mixture: {datasets: [{path: 's3://b/d'}], storage_options: {region: r, secret_key:MARK}}",
        "mixture: {datasets: [{path: 's3://b/d'}], storage_options: {region: r, secret_key: MARK}}",
    ],
)
def test_a_mistake_in_a_config(tmp_path, text):
    (path := tmp_path / "config.yaml").write_text(text.replace("MARK", MARK))
    with pytest.raises(ingest.ConfigError) as caught:
        ingest.describe(ingest.load_config(path))
    assert MARK not in str(caught.value)


@pytest.mark.parametrize(
    "override",
    [
        "mixture.storage_options.secret_key:MARK",
        "mixture.storage_options.secret_key=*MARK",
        "mixture.storage_options={secret_key: MARK",
        "mixture.datasets.3.storage_options.token=MARK",
        "mixture.storage_options=MARK",
    ],
)
def test_a_mistake_in_an_override(override):
    with pytest.raises(ingest.ConfigError, match="storage_options") as caught:
        config_for("d", None, override.replace("MARK", MARK))
    assert MARK not in str(caught.value)


def test_a_store_that_repeats_the_key_in_its_error():
    store = Store("s3://bucket", {"access_key": MARK})
    with pytest.raises(ingest.StorageError, match=r"no key \*\*\*"), store.translate_errors("file"):
        raise OSError(f"no key {MARK}")
