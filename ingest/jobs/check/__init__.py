"""Finds every fault of a mixture's datasets, and the settings that would make them usable."""

from ingest.jobs.check.report import CheckReport
from ingest.jobs.check.run import check
from ingest.jobs.check.skipping import require_sound_numbers, without_faults

__all__ = ["CheckReport", "check", "require_sound_numbers", "without_faults"]
