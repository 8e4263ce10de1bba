from ingest.trainers.groot.adapter import run
from ingest.trainers.launcher import launch

if __name__ == "__main__":
    launch(run)
