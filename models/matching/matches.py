"""The result of matching one pair."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

_PER_MATCH_FIELDS = ("visible_xy", "thermal_xy", "score", "sigma_px", "keypoint_index", "track_id")


@dataclass(frozen=True)
class Matches:
    """Corresponding points, in each camera's original pixels, x then y.

    Attributes:
        visible_xy: (N, 2).
        thermal_xy: (N, 2).
        score: (N,) the probability that each match is right; the raw score with the paper preset.
        keypoints: How many points were tried.
        stage_seconds: The time of each stage. Concurrent stages are each counted in full.
        sigma_px: (N,) the standard deviation of `thermal_xy` on each axis, in thermal pixels.
        keypoint_index: (N,) each match's row in the caller's `keypoints`, or else its grid cell.
        track_id: (N,), from a `Tracker`.
    """

    visible_xy: NDArray[np.float32]
    thermal_xy: NDArray[np.float32]
    score: NDArray[np.float32]
    keypoints: int = 0
    stage_seconds: dict[str, float] = field(default_factory=dict)
    sigma_px: NDArray[np.float32] | None = None
    keypoint_index: NDArray[np.int64] | None = None
    track_id: NDArray[np.int64] | None = None

    @classmethod
    def create_empty(cls) -> "Matches":
        xy, values = np.empty((0, 2), np.float32), np.empty(0, np.float32)
        return cls(xy, xy, values, sigma_px=values, keypoint_index=np.empty(0, np.int64))

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, selection: NDArray | slice) -> "Matches":
        """The matches that a mask, an index array or a slice selects."""
        arrays = {name: getattr(self, name) for name in _PER_MATCH_FIELDS}
        return replace(self, **{k: v[selection] for k, v in arrays.items() if v is not None})
