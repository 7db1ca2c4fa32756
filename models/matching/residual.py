"""A second pass for a pair whose calibration is rotated or scaled.

Neighboring cells then have different displacements, so their votes are weak and distant ones look
like rivals. The plausible points give the similarity, and the search works in full once the thermal
image is corrected.
"""

from dataclasses import dataclass

import cv2
import numpy as np
import torch

from crossband.frames import Image
from crossband.models.flow import FIELD_CENTER, FIELD_STRIDE
from crossband.models.matching.config import MatchingConfig
from crossband.models.matching.filters import filter_by_region, is_in_frame
from crossband.models.matching.pipeline import IS_MATCH, IS_PLAUSIBLE, THERMAL_XY, XY, Pipeline

MIN_MATCH_COUNT, MAX_SAMPLE_COUNT = 6, 80
MIN_INLIER_FRACTION, INLIER_TOLERANCE = 0.6, 4.0  # working pixels
MIN_SPREAD = 30  # working pixels; a smaller cluster is likelier a slanted surface


@dataclass(frozen=True)
class ResidualSimilarity:
    matrix: np.ndarray  # (2, 3) from the visible working image to the thermal one

    def correct_image(self, thermal: Image) -> Image:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        size = thermal.shape[::-1]
        return cv2.warpAffine(thermal, self.matrix, size, None, flags, cv2.BORDER_REFLECT_101)

    def restore_table(
        self, table: np.ndarray, pipeline: Pipeline, normals: np.ndarray | None
    ) -> None:
        """Map a corrected pair's matches back in place, and apply the search region to them."""
        table[:, THERMAL_XY] = self._transform_points(table[:, THERMAL_XY])
        rows = torch.from_numpy(table)[None]
        xy, thermal_xy = rows[..., XY], rows[..., THERMAL_XY]
        is_match = (rows[..., IS_MATCH] > 0) & is_in_frame(thermal_xy, pipeline.size)
        batch_normals = None if normals is None else torch.from_numpy(normals)[None]
        rows[..., IS_MATCH] = filter_by_region(
            xy, thermal_xy - xy, is_match, batch_normals, pipeline.config
        )

    def restore_field(self, field: np.ndarray) -> None:
        """Likewise for its (h, w, 3) dense field."""
        xy = FIELD_STRIDE * np.indices(field.shape[:2])[::-1].transpose(1, 2, 0) + FIELD_CENTER
        field[..., :2] = self._transform_points(xy + field[..., :2]) - xy

    def _transform_points(self, xy: np.ndarray) -> np.ndarray:
        return xy @ self.matrix[:, :2].T + self.matrix[:, 2]


def estimate_residual_similarity(
    table: np.ndarray, config: MatchingConfig
) -> ResidualSimilarity | None:
    """The rotation and scale that most of a pair's matches share, if it is worth a second pass."""
    rows = table[table[:, IS_PLAUSIBLE] > 0]
    if len(rows) < MIN_MATCH_COUNT:
        return None
    rows = rows[:: 1 + len(rows) // MAX_SAMPLE_COUNT]
    xy, thermal_xy = rows[:, XY].copy(), rows[:, THERMAL_XY].copy()
    matrix, inliers = cv2.estimateAffinePartial2D(
        xy, thermal_xy, ransacReprojThreshold=INLIER_TOLERANCE, maxIters=20, refineIters=3
    )
    if matrix is None or np.hypot(matrix[0, 0] - 1, matrix[1, 0]) < config.min_residual_similarity:
        return None
    spread = np.sqrt(xy[inliers.ravel() > 0].var(axis=0).sum())
    is_supported = inliers.mean() > MIN_INLIER_FRACTION and spread > MIN_SPREAD
    return ResidualSimilarity(matrix) if is_supported else None
