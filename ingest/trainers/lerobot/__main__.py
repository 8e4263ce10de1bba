from ingest.trainers.launcher import launch
from ingest.trainers.lerobot.adapter import run

if __name__ == "__main__":
    launch(run)
