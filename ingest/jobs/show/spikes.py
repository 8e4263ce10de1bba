"""Chooses the step to show, if the user has not."""

import numpy as np
import pandas as pd

_BASELINE_STEPS = 20
_OTHER_SPIKES = 4
_CLEAR_RISE = 5  # In median changes from one step to the next, which noise seldom reaches.


def choose_step(losses: "pd.Series[float]") -> tuple[int, str]:
    """Returns the step of the worst loss spike, and a sentence that says why.

    A run's highest loss is mostly its first. So a spike is measured from the median of the steps
    before it. `losses` is as from `LogReader.losses`.
    """
    known = losses[~np.isneginf(losses)]
    if known.empty:
        return int(losses.index[-1]), "This is the last step, since the run recorded no loss."
    if len(broken := known[~np.isfinite(known)]):
        return int(broken.index[0]), f"This is the first step whose loss is {broken.iloc[0]}."
    baseline = _baseline(known)
    rises = (known - baseline).nlargest(1 + _OTHER_SPIKES)
    if not len(rises := rises[rises > 0]):
        return int(known.idxmax()), "This step has the run's highest loss. The loss never rose."
    step, *others = map(int, rises.index)
    reason = (
        f"This is the run's worst loss spike: {known[step]:.4g}, after a median of "
        f"{baseline[step]:.4g} in the steps before."
    )
    listed = ", ".join(f"{other} ({known[other]:.4g})" for other in others)
    return step, f"{reason} Next come the steps {listed}." if others else reason


def steps_to_search(losses: "pd.Series[float]") -> list[int]:
    """Returns the steps by how far their loss rose, or none if the loss has a clear spike."""
    known = losses[~np.isneginf(losses)]
    if len(known) < 2 or not np.isfinite(known).all():
        return []
    rises = (known - _baseline(known)).fillna(0).sort_values(ascending=False, kind="stable")
    if rises.iloc[0] > _CLEAR_RISE * known.drop(rises.index[0]).diff().abs().median():
        return []
    return list(map(int, rises.index))


def _baseline(losses: "pd.Series[float]") -> "pd.Series[float]":
    return losses.rolling(_BASELINE_STEPS, min_periods=1).median().shift()
