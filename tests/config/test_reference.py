"""Every setting has a description, and the files that are generated from them are up to date."""

import pydoc

import pytest
from ruamel.yaml import YAML

import ingest
from tests import reference


def test_every_setting_has_a_description():
    models = {"": reference.SCHEMA, **dict(reference.all_models())}
    assert {model["title"] for model in models.values()} >= {"Pose", "DropIdle", "TransformCall"}
    for path, model in models.items():
        assert model["description"].endswith("."), path
        for key, setting in model["properties"].items():
            assert setting.get("description", "").endswith("."), f"{path}.{key}"


def test_help_shows_the_descriptions():
    text = pydoc.plain(pydoc.render_doc(ingest.LoaderConfig))
    assert "batch_size: The number of samples in each rank's batch." in text


@pytest.mark.parametrize("name", reference.FILES)
def test_the_generated_files_are_up_to_date(name):
    text = (reference.ROOT / name).read_text(encoding="utf-8")
    assert text == reference.FILES[name](), "Run `make docs`."


def test_the_reference_yaml_has_every_key_at_its_default():
    file = reference.ROOT / "train/configs/reference.yaml"
    minimal = ingest.parse_config(
        {
            "mixture": {"datasets": [{"path": "data/example"}]},
            "sample": {"streams": {"example": {}}},
        }
    )
    assert ingest.load_config(file) == minimal
    assert YAML(typ="safe").load(file) == minimal.model_dump(mode="json")
