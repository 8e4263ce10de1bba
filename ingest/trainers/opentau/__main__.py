from ingest.trainers.launcher import launch
from ingest.trainers.opentau.adapter import run

if __name__ == "__main__":
    launch(run)
