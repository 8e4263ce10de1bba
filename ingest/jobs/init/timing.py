"""Chooses the rate and the length of the action chunk."""

import statistics
from collections.abc import Sequence

import numpy as np

from ingest.errors import abridged
from ingest.jobs.init.draft import Draft
from ingest.jobs.init.survey import ACTIONS, STATE, Survey

_MIN_RATE = 10  # In Hz. No robot is slowed to less than this.
_MIN_HORIZON, _MAX_HORIZON = 4, 50
_CORRELATION = 0.8  # An absolute command and the joint that follows it correlate at least so well.
_CLIPPED = 0.02  # The share of values clipped at each end, or one spike would set the correlation.


def choose_timing(draft: Draft, surveys: Sequence[Survey]) -> tuple[float | str, int]:
    """Returns `sample.fps` and a horizon of about one second.

    Unlike rates are lowered to the slowest, which skips rows. That is right only for absolute
    commands: skipping two of three deltas would leave a third of the motion.
    """
    rates = [survey.inventory.info.fps for survey in surveys]
    slowest, listed = min(rates), abridged([f"{rate:g}" for rate in sorted(set(rates))], 8)
    faster = [survey for survey in surveys if survey.inventory.info.fps > slowest]
    relative = [survey.name for survey in faster if not _has_absolute_actions(survey)]
    fps: float | str = slowest
    if not faster:
        reason = "the rate of the recordings, in Hz."
        other = "a lower rate, which skips rows and so suits only absolute actions"
    elif unknown := [survey.name for survey in surveys if survey.inventory.is_rate_unknown]:
        fps = "native"
        reason = f"each dataset keeps its rate, since that of {abridged(unknown, 4)} is unknown."
        other = "a rate in Hz, so that every chunk lasts equally long"
    elif slowest >= _MIN_RATE and not relative:
        reason = f"the lowest of the rates ({listed} Hz), so that every chunk lasts equally long."
        other = "`native`, which keeps every row of each dataset"
    else:
        fps, reason = "native", f"each dataset keeps its rate ({listed} Hz), since "
        reason += (
            f"the actions of {abridged(relative, 4)} may be relative, and then none can be skipped."
            if relative
            else f"{slowest:g} Hz is too slow for the others."
        )
        other = f"{slowest:g}, so that every chunk lasts equally long"
    draft.guess(("sample", "fps"), reason, [other])
    steps = statistics.median_low(rates) if fps == "native" else slowest
    horizon = min(max(round(steps), _MIN_HORIZON), _MAX_HORIZON)
    others = ["any number of steps. ACT uses 100, pi0 50 and GR00T 16"]
    others += ["add `delta: state`, to make absolute actions relative to the current state"]
    has_state = any(survey.vectors[STATE] for survey in surveys)
    reason = f"a chunk of {horizon / steps:.2g} s at {steps:g} Hz."
    draft.guess(("streams", ACTIONS, "horizon"), reason, others[: 1 + has_state])
    return fps, horizon


def _has_absolute_actions(survey: Survey) -> bool:
    """Returns whether most of the action's dimensions each move with one of the state's."""
    sides = []
    for stream in (ACTIONS, STATE):
        keys = next(iter(survey.vectors[stream]), [])
        found = [values for values in map(survey.inventory.values, keys) if values is not None]
        if len({len(values) for values in found}) != 1 or not len(found[0]):
            return False
        values = np.hstack(found)
        values = values[:, np.isfinite(values).all(axis=0)]
        if len(values) > 3:
            low = np.quantile(values, _CLIPPED, axis=0, method="higher")
            values = values.clip(low, np.quantile(values, 1 - _CLIPPED, axis=0, method="lower"))
        values = values[:, np.ptp(values, axis=0) > 0]
        sides.append((values - values.mean(axis=0)) / values.std(axis=0))
    actions, state = sides
    if len(actions) != len(state) or not (actions.size and state.size):
        return False
    best = np.abs(actions.T @ state / len(state)).max(axis=1)
    return bool(np.mean(best > _CORRELATION) > 0.5)
