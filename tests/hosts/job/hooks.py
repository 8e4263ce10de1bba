"""The job's hook. It has a module of its own, so that decode workers import no torch."""

from pathlib import Path


def note(sample):
    """Lists the sample in a file of the host that makes it."""
    with (Path.home() / "made").open("a") as file:
        file.write("{:.0f} {:.0f}\n".format(*sample["state"]))
    return sample
