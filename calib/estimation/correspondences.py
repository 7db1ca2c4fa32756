"""Point correspondences, pooled over image pairs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from crossband.geometry import Calibration, Points
from crossband.models.matching.matches import Matches

GRID_SIZE = 8  # cells along each side of the overlap
PARALLAX_MARGIN = 3  # tolerances within which a match supports an alignment
_MAX_CLUSTERED_POINTS = 1000
_CONFIDENT_LOG_ODDS = 2.2  # about the matcher's default threshold
_FALSE_MATCH_LOG_ODDS = 1.6  # typical of matches under a wrong alignment


@dataclass(frozen=True)
class Correspondences:
    visible_xy: Points
    thermal_xy: Points
    pair_index: NDArray[np.intp]  # (N,)
    log_odds: NDArray[np.float64]  # (N,) of being correct

    @classmethod
    def from_points(cls, pairs: Iterable[tuple[NDArray, NDArray]]) -> "Correspondences":
        """Pools each pair's visible and thermal points, with equal confidence."""
        rows = [np.column_stack([v, t, np.full(len(v), i)]) for i, (v, t) in enumerate(pairs)]
        table = np.concatenate([np.empty((0, 5)), *rows])
        return cls(table[:, :2], table[:, 2:4], table[:, 4].astype(np.intp), np.ones(len(table)))

    @classmethod
    def from_matches(cls, pairs: Sequence[Matches]) -> "Correspondences":
        points = cls.from_points((matches.visible_xy, matches.thermal_xy) for matches in pairs)
        score = np.concatenate([np.empty(0), *(matches.score for matches in pairs)])
        probability = score.clip(0.001, 0.999)
        return replace(points, log_odds=np.log(probability / (1 - probability)))

    def __len__(self) -> int:
        return len(self.pair_index)

    def __getitem__(self, selection: NDArray | slice) -> "Correspondences":
        return Correspondences(*(column[selection] for column in vars(self).values()))

    @property
    def is_confident(self) -> NDArray[np.bool_]:
        return self.log_odds > _CONFIDENT_LOG_ODDS

    def take_sample(self, max_count: int) -> "Correspondences":
        return self[:: len(self) // max_count + 1]

    def compute_displacements(self, calibration: Calibration) -> Points:
        """Returns measured minus predicted thermal positions."""
        return self.thermal_xy - calibration.to_thermal(self.visible_xy)

    def compute_errors(self, calibration: Calibration) -> NDArray[np.float64]:
        return np.hypot(*self.compute_displacements(calibration).T)

    def decompose_displacements(self, calibration: Calibration) -> tuple[NDArray, NDArray]:
        """Returns the signed components along and across the epipolar lines, which must exist."""
        displacements = self.compute_displacements(calibration)
        # The direction at the midpoint follows a line that the lens bends.
        directions = calibration.compute_epipolar_directions(self.thermal_xy - displacements / 2)
        rotated = (displacements @ (1, 1j)) * (directions @ (1, -1j))
        return rotated.real, rotated.imag

    def compute_model_errors(self, calibration: Calibration) -> NDArray[np.float64]:
        """Returns the errors that depth cannot explain: all of each, without an epipole."""
        if calibration.epipole is None:
            return self.compute_errors(calibration)
        return np.abs(self.decompose_displacements(calibration)[1])

    def compute_support(self, calibration: Calibration) -> float:
        """Sums the inliers' log odds in excess of a false match's.

        A wrong alignment can have as many matches as the correct one, but few confident ones.
        """
        is_inlier = self.compute_model_errors(calibration) < PARALLAX_MARGIN * get_tolerance(
            calibration
        )
        return float((self.log_odds[is_inlier] - _FALSE_MATCH_LOG_ODDS).clip(min=0).sum())

    def compute_confident_coverage(self, calibration: Calibration) -> float:
        """Returns the fraction of the overlap with a match that the matcher would publish."""
        return compute_coverage(self.thermal_xy[self.is_confident], calibration)

    def cluster_by_displacement(
        self, calibration: Calibration, max_clusters: int
    ) -> Iterator["Correspondences"]:
        """Yields points with a common displacement, as at one depth; the most confident first."""
        remaining = self.take_sample(_MAX_CLUSTERED_POINTS)
        for _ in range(max_clusters):
            if not len(remaining):
                return
            displacements = remaining.compute_displacements(calibration) @ (1, 1j)
            is_near = np.abs(displacements[:, None] - displacements) < get_tolerance(calibration)
            is_member = is_near[(is_near @ remaining.log_odds).argmax()]
            yield remaining[is_member]
            remaining = remaining[~is_member]


def get_tolerance(calibration: Calibration) -> float:
    """Returns the inlier threshold in thermal pixels: 3 for a VGA sensor."""
    return float(3 * np.sqrt(max(calibration.thermal_size) / 640))


def compute_cell_indices(thermal_xy: Points, calibration: Calibration) -> NDArray[np.intp]:
    """Returns each point's cell in a GRID_SIZE by GRID_SIZE division of the overlap."""
    x, y = calibration.overlap[1].T  # reducing columns one by one is many times as fast
    low = np.array([x.min(), y.min()])
    fraction = (thermal_xy - low) / np.maximum((x.max(), y.max()) - low, 1)
    column, row = (fraction * GRID_SIZE).clip(0, GRID_SIZE - 1).astype(np.intp).T
    return np.asarray(row * GRID_SIZE + column)


def compute_coverage(thermal_xy: Points, calibration: Calibration) -> float:
    """Returns the fraction of the overlap that lies in cells with a point."""
    occupied = compute_cell_indices(thermal_xy, calibration)
    overlap_cells = compute_cell_indices(calibration.overlap[1], calibration)
    return float(np.isin(overlap_cells, occupied).mean())
