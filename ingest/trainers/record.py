"""Records in a checkpoint which data it was trained on."""

import json
import tempfile
from pathlib import Path
from typing import Any

import ingest
from ingest.trainers.summary import dataset_line

MIXTURE_FILE = "ingest_mixture.yaml"
_NOT_RECORDED: dict[str, Any] = {
    "train": True,
    "loader": {"runtime_env"},
    "mixture": {"storage_options": True, "datasets": {"__all__": {"storage_options"}}},
}


def record_mixture(
    folder: Path, loader: ingest.Loader, config: ingest.Config | None = None
) -> None:
    """Writes the resolved config, with each dataset's share and frames in a comment.

    Checkpoints get published, so storage options, `runtime_env` and URLs' credentials are omitted.

    Args:
        folder: The folder of the model's weights.
        loader: The training loader.
        config: Recorded instead of the loader's config, where that has generated streams.
    """
    public = (config or loader.config).without_secrets()
    tree = public.model_dump(mode="json", exclude_unset=True, exclude=_NOT_RECORDED)
    # The lines are escaped as JSON, so that no character of a name can end the comment.
    comment = "".join(f"# {json.dumps(dataset_line(d))[1:-1]}\n" for d in loader.datasets)
    with tempfile.NamedTemporaryFile() as yaml, ingest.atomic_write(folder / MIXTURE_FILE) as file:
        ingest.save_config(ingest.parse_config(tree), yaml.name)
        file.write(comment.encode() + Path(yaml.name).read_bytes())
