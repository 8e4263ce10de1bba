"""All that is kept of one camera in one episode, once its pictures have been looked at."""

from dataclasses import dataclass

import numpy as np

from ingest.arrays import Floats
from ingest.jobs.check.pictures.lag import Lag, drift_of, lag_of
from ingest.jobs.check.pictures.matching import FEWEST_ROWS, match
from ingest.jobs.check.pictures.motion import Pictures, picture_motion
from ingest.jobs.check.pictures.stills import Still, find_stills
from ingest.jobs.check.pictures.swaps import Signature, signature_of

_TRACED_ROWS = 600


@dataclass(frozen=True)
class Observation:
    lag: Lag
    scores: Floats | None  # None if there was nothing to match.
    drift: tuple[int, int] | None
    stills: list[Still]
    signature: Signature
    speeds: Floats  # [rows, 2], of the picture and of the joints, for a plot.

    @classmethod
    def of(cls, pictures: Pictures, colour: Floats, joints: Floats, fps: float) -> "Observation":
        """`colour` is the mean picture, and `joints` is their motion."""
        motion, scores, drift = picture_motion(pictures), None, None
        if len(pictures) < FEWEST_ROWS:
            lag = Lag(None, reason=f"it takes episodes of {FEWEST_ROWS} or more frames")
        elif not joints.any():
            lag = Lag(None, reason="the robot does not move")
        else:
            scores, local_scores = match(motion, joints)
            lag, drift = lag_of(scores), drift_of(local_scores)
        stills = find_stills(pictures, joints, fps, lag.frames or 0)
        if drift:
            lag = Lag(None, min(lag.confidence, 0.4), "the lag is not steady")
        speeds = np.column_stack([np.linalg.norm(side, axis=1) for side in (motion, joints)])
        signature = signature_of(colour, pictures, motion, joints)
        return cls(lag, scores, drift, stills, signature, speeds[:_TRACED_ROWS])
