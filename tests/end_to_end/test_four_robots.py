import json
import subprocess
import sys

import ingest
from ingest.storage.files import Store
from tests.servers import Proxy
from tests.support import ROOT, command, metrics, wait_until

CONFIG = ROOT / "train/configs/four-robots.yaml"


def test_the_mixture_trains_from_s3_to_s3_through_an_outage(data, s3, cluster):
    (bucket := s3.root / "robots").mkdir(exist_ok=True)
    for name in ("g1", "cr5", "gr1", "piper"):
        (bucket / name).symlink_to(data / name)
    wait_until(lambda: Store("s3://robots", s3.options()).exists("piper/meta/info.json"))
    run_dir = bucket / "runs/four-robots"
    with Proxy(s3.port) as proxy:
        options = [f"mixture.storage_options={json.dumps(s3.options())}"]
        result = command("ingest", "stats", CONFIG, *options)
        assert result.returncode == 0, result.stderr
        options += [f"mixture.datasets.0.storage_options={json.dumps(s3.options(proxy.port))}"]
        options += ["train.steps=80", "train.checkpoint_every=40", "--json"]
        with subprocess.Popen(
            [sys.executable, "-m", "train", CONFIG, *options], stdout=subprocess.PIPE
        ) as run:
            wait_until(lambda: proxy.requests > 100 or run.poll() is not None)
            proxy.failing = True
            wait_until(lambda: proxy.refused > 30 or run.poll() is not None)
            proxy.failing = False
            try:
                summary = json.loads(run.communicate(timeout=300)[0])
            finally:
                run.kill()
    assert summary["last_loss"] < summary["first_loss"] and summary["skipped"] == 0
    for dataset in ingest.describe(ingest.load_config(CONFIG, options[:1]))["datasets"]:
        assert abs(summary["shares"][dataset["name"]] - dataset["share"]) < 0.03
    assert [line["step"] for line in metrics(run_dir)] == list(range(1, 81))
    assert (
        "complete at step 80"
        in command("ingest", "train", CONFIG, *options[:1], "train.steps=80").stdout
    )
    assert "dummy" not in (run_dir / "config.json").read_text()
