import shutil
from types import SimpleNamespace

import ingest
from ingest.storage.files import Store
from tests.servers import Proxy
from tests.support import TOP, config_for, wait_until


def test_an_outage_while_a_dataset_is_opened_is_waited_out(
    s3, s3_fails_at_once, marked, monkeypatch
):
    shutil.copytree(marked, s3.root / "opening/marked")
    wait_until(lambda: Store("s3://opening/marked", s3.options()).exists("meta/info.json"))
    with Proxy(s3.port) as proxy:

        def recover(seconds):
            proxy.failing = False

        # The outage ends at our first pause.
        monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=recover))
        proxy.failing = True
        entry = {"path": "s3://opening/marked", "storage_options": s3.options(proxy.port)}
        assert len(ingest.dataset(config_for(entry, {TOP: {}}))) == 300 and proxy.refused
