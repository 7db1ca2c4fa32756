"""The matcher's core: from a batch of working images to matches, on any device.

All shapes are fixed and nothing is read back, so a backend can capture it as one CUDA graph.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from crossband.geometry import Size
from crossband.models.dense import compute_raw_score
from crossband.models.executor import Executor
from crossband.models.flow import compute_confidence
from crossband.models.matching.config import MatchingConfig
from crossband.models.matching.disparity import refine_disparities
from crossband.models.matching.filters import filter_by_region, is_in_frame
from crossband.models.matching.scorers import CHUNK_POINTS, Networks

# The columns of the (B, N, 9) table that a pipeline returns, in working pixels.
XY, THERMAL_XY, SCORE, SIGMA, IS_TRIED, IS_MATCH = slice(0, 2), slice(2, 4), 4, 5, 6, 7
IS_PLAUSIBLE = 8  # a match, or a point that the dense network rejects only for its rivals


@dataclass(frozen=True)
class Pipeline:
    networks: Networks
    config: MatchingConfig
    size: Size  # of the working frame, before padding
    is_paper: bool = False
    with_field: bool = False

    def __call__(self, executor: Executor, **inputs: Tensor) -> list[Tensor]:
        return (self.score_in_place if self.is_paper else self.find_matches)(executor, **inputs)

    def find_matches(
        self,
        executor: Executor,
        visible: Tensor,
        thermal: Tensor,
        in_view: Tensor,
        xy: Tensor | None = None,
        normals: Tensor | None = None,
        overlay_displacements: Tensor | None = None,
        ranges: Tensor | None = None,
    ) -> list[Tensor]:
        """Detect, search, score and filter.

        Args:
            executor: Schedules and times the stages.
            visible: (B, H, W) padded working images, in any unit.
            thermal: Likewise.
            in_view: (B, N) whether the visible camera sees each point or keypoint cell.
            xy: (B, N, 2) the caller's points, instead of detected ones.
            normals: (B, H / 16, W / 16, 2) unit vectors across the epipolar lines, if known.
            overlay_displacements: For `refine_disparities`, which runs only if they are given.
            ranges: (B, 2, 2) each image's black level and span, for a patch scorer.

        Returns:
            The table of all N points and, `with_field`, the (B, H / 8, W / 8, 3) dense field.
        """
        networks, config = self.networks, self.config
        images = visible[:, None].float(), thermal[:, None].float()
        prediction = networks.dense(*images, xy, normals, executor)
        xy, is_valid = prediction.keypoints
        displacement = prediction.points[..., :2]
        sigma = config.sigma_scale * prediction.points[..., 3].exp()
        thermal_xy = xy + displacement

        with executor.measure("score"):
            calibration, raw = networks.dense_calibration, compute_raw_score(prediction.points)
            penalty = prediction.points[..., 4]
            score = calibration.to_probability(raw + penalty.clamp(max=config.rival_allowance))
            unpenalized_score = calibration.to_probability(raw + penalty)
            is_candidate = is_in_frame(thermal_xy, self.size)
            tested_score = unpenalized_score if config.ignores_rivals else score
            if networks.patch_scorer and ranges is not None:
                # A patch scorer sees two patches only, and so cannot detect ambiguity.
                is_candidate &= score >= calibration.threshold
                tested_score = score = networks.patch_scorer.score_candidates(
                    _scale_images(images, ranges), (xy, thermal_xy), is_candidate, executor
                )

        with executor.measure("check"):
            is_tried = is_valid & in_view & is_in_frame(xy, self.size)
            is_tried &= min(self.size) >= config.min_working_side
            is_match = is_tried & is_candidate & (tested_score >= config.threshold)
            is_match = filter_by_region(xy, displacement, is_match, normals, config)
            is_plausible = is_match | is_tried & (unpenalized_score >= calibration.threshold)

        if normals is not None and overlay_displacements is not None:
            with executor.measure("refine"):
                thermal_xy = refine_disparities(
                    images,
                    (xy, thermal_xy),
                    sigma,
                    is_match,
                    normals,
                    overlay_displacements,
                    executor,
                )
                is_match = is_match & is_in_frame(thermal_xy, self.size)

        table = _make_table(xy, thermal_xy, score, sigma, is_tried, is_match, is_plausible)
        if not self.with_field:
            return [table]
        with executor.measure("register"):
            field = networks.dense.compute_field(prediction, is_tried, executor)
            return [table, torch.cat([field[..., :2], compute_confidence(field)], dim=-1)]

    def score_in_place(
        self,
        executor: Executor,
        visible: Tensor,
        thermal: Tensor,
        in_view: Tensor,
        xy: Tensor,
        ranges: Tensor,
    ) -> list[Tensor]:
        """The papers' pipeline: the raw score at the calibrated position, with no search."""
        assert self.networks.patch_scorer
        with executor.measure("score"):
            images = _scale_images((visible[:, None], thermal[:, None]), ranges)
            score_points = partial(
                self.networks.patch_scorer.network.score_cropped_patches, *images
            )
            score = executor.map_chunks(score_points, CHUNK_POINTS, xy, xy)
        is_tried = in_view & is_in_frame(xy, self.size)
        is_match = is_tried & (score >= self.config.threshold)
        sigma = torch.full_like(score, torch.nan)
        return [_make_table(xy, xy, score, sigma, is_tried, is_match, is_match)]


def _scale_images(images: tuple[Tensor, Tensor], ranges: Tensor) -> tuple[Tensor, Tensor]:
    visible, thermal = (
        ((image - black.view(-1, 1, 1, 1)) / span.view(-1, 1, 1, 1)).clamp_(0, 1)
        for image, (black, span) in zip(images, ranges.permute(1, 2, 0), strict=True)
    )
    return visible, thermal


def _make_table(xy: Tensor, thermal_xy: Tensor, *columns: Tensor) -> Tensor:
    return torch.cat([xy, thermal_xy, *(column[..., None] for column in columns)], dim=-1)
