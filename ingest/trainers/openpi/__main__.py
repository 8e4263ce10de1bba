from ingest.trainers.launcher import launch
from ingest.trainers.openpi.adapter import run

if __name__ == "__main__":
    launch(run)
