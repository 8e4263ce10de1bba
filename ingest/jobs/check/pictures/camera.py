"""Analyses one camera in one episode."""

from dataclasses import dataclass

import numpy as np

from ingest.arrays import Floats
from ingest.jobs.check.pictures.lag import Lag, estimate_drift, estimate_lag
from ingest.jobs.check.pictures.matching import MIN_ROWS, match
from ingest.jobs.check.pictures.motion import Pictures, picture_motion
from ingest.jobs.check.pictures.outages import Outage, find_outages
from ingest.jobs.check.pictures.swaps import Signature, camera_signature

_PLOTTED_ROWS = 600


@dataclass(frozen=True)
class CameraAnalysis:
    """What the picture checks keep of one camera in one episode, in place of its frames."""

    lag: Lag
    scores: Floats | None  # [PARTS, LAGS], or None if there was no motion to match.
    drift: tuple[int, int] | None  # The lag at the start and at the end, if it changes.
    outages: list[Outage]
    signature: Signature
    speeds: Floats  # [rows, 2]: the picture's speed and the joints', for a plot.

    @classmethod
    def of(cls, pictures: Pictures, colour: Floats, joints: Floats, fps: float) -> "CameraAnalysis":
        """Analyses grey `pictures`, given their mean `colour` and the `joints`' velocities."""
        motion, scores, drift = picture_motion(pictures), None, None
        if len(pictures) < MIN_ROWS:
            lag = Lag(None, reason=f"it takes episodes of {MIN_ROWS} or more frames")
        elif not joints.any():
            lag = Lag(None, reason="the robot does not move")
        else:
            scores, local_scores = match(motion, joints)
            lag, drift = estimate_lag(scores), estimate_drift(local_scores)
        outages = find_outages(pictures, joints, fps, lag.frames or 0)
        if drift:
            lag = Lag(None, min(lag.confidence, 0.4), "the lag is not steady")
        speeds = np.column_stack([np.linalg.norm(side, axis=1) for side in (motion, joints)])
        signature = camera_signature(colour, pictures, motion, joints)
        return cls(lag, scores, drift, outages, signature, speeds[:_PLOTTED_ROWS])
