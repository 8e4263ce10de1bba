import signal
import subprocess
import sys

import pytest

from tests.catalog.curation.support import config_with
from tests.catalog.curation.test_evaluation import ENDLESS
from tests.support import NUMBERS, ROOT, saved

JOB = """
import sys, ingest
from ingest.catalog.curation.evaluate import Evaluator
evaluate = Evaluator._evaluate
Evaluator._check_types = lambda self: None
Evaluator._evaluate = lambda *given: print(flush=True) or evaluate(*given)
ingest.describe(ingest.load_config(sys.argv[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 4])
def test_ctrl_c_ends_a_job_in_an_endless_rule(labelled, tmp_path, threads):
    config = config_with(labelled, NUMBERS, f"loader.read_threads={threads}", where=ENDLESS)
    line = [sys.executable, "-c", JOB, saved(config, tmp_path)]
    with subprocess.Popen(line, cwd=ROOT, stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            job.send_signal(signal.SIGINT)
            assert job.wait(30) == -signal.SIGINT
        finally:
            job.kill()
