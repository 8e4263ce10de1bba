"""Records in a checkpoint which data it was trained on."""

import json
from pathlib import Path

import ingest
from ingest.trainers.summary import dataset_line

MIXTURE_FILE = "ingest_mixture.yaml"


def record_mixture(
    folder: Path, loader: ingest.Loader, config: ingest.Config | None = None
) -> None:
    """Writes the resolved config, with each dataset's share and frames in a comment.

    Checkpoints get published, so it has no storage options, `runtime_env` or URLs' credentials.

    Args:
        folder: Beside the model's weights.
        loader: The training loader.
        config: To record in place of the loader's, if that one has made-up streams.
    """
    tree = (config or loader.config).without_secrets().model_dump(mode="json", exclude_unset=True)
    tree.pop("train", None)
    tree.get("loader", {}).pop("runtime_env", None)
    for section in (tree["mixture"], *tree["mixture"]["datasets"]):
        section.pop("storage_options", None)
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{MIXTURE_FILE}.partial"
    ingest.save_config(ingest.parse_config(tree), partial)
    # As JSON, so that no character of a name can end the comment.
    lines = [json.dumps(dataset_line(dataset))[1:-1] for dataset in loader.datasets]
    comment = "".join(f"# {line}\n" for line in lines)
    partial.write_text(comment + partial.read_text(encoding="utf-8"), encoding="utf-8")
    partial.replace(folder / MIXTURE_FILE)
