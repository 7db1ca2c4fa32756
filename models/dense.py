"""The dense network: where each visible point lies in the thermal image, and how certainly."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from crossband.models.cost_volume import (
    TILE,
    CostAggregation,
    WindowCosts,
    add_zero_border,
    arrange_tiles,
    correlate_windows,
    decode_displacement,
)
from crossband.models.encoder import STRIDE, Encoder, EncoderShape
from crossband.models.executor import SERIAL, Executor
from crossband.models.flow import FlowHead
from crossband.models.keypoints import KeypointDetector, Keypoints
from crossband.models.layers import make_square_offsets, repeat_cells
from crossband.models.refinement import CostVolume, PointRefiner, RefinementHead
from crossband.models.rivals import WideRivalDetector, measure_peak_ratio
from crossband.models.wide_search import (
    EXCLUDED_LOGIT,
    WideResult,
    WideSearch,
    arrange_keys,
    arrange_queries,
    correlate_tiles,
    index_wide_displacements,
)

SIGMA_PENALTY = 2.0  # logits for each unit of log sigma
CHUNK_POINTS = 1400
PATCH_SEARCH_RADIUS = 6  # cells, in `score_patches`


class FineFeatures(NamedTuple):
    """The features in the layouts that the stages after the wide search read."""

    queries: Tensor  # visible descriptors, from `arrange_tiles`
    keys: Tensor  # thermal descriptors, from `add_zero_border`
    visible_fine: Tensor
    thermal_fine: Tensor


class Prediction(NamedTuple):
    keypoints: Keypoints
    # (B, N, 5): displacement x and y in pixels, confidence logit, log sigma, and the penalty for
    # rivals. The losses omit the penalty, since the logit would learn to offset it.
    points: Tensor
    volume: CostVolume
    visible_descriptors: Tensor  # (B, H / 8, W / 8, C)
    thermal_descriptors: Tensor  # (B, H / 4, W / 4, C)


class DenseMatchNet(nn.Module):
    """Features, a wide and a fine search, then a refinement of each point's best displacement.

    The first `descriptor_count` channels are searched, and the first `wide_count` of those in
    the wide search. The other `fine_count` are compared only at the best displacement, and
    encode the sub-cell offset.
    """

    patch_size = 64  # in `score_patches`

    def __init__(
        self,
        encoder: EncoderShape,
        descriptor_count: int,
        fine_count: int,
        wide_count: int,
        radius: int,
        refinement_width: int,
    ) -> None:
        super().__init__()
        self.descriptor_count, self.wide_count, self.radius = descriptor_count, wide_count, radius
        self.encoder = Encoder(encoder, descriptor_count + fine_count)
        self.detector = KeypointDetector()
        self.wide_search, self.rival_detector = WideSearch(), WideRivalDetector()
        self.prior_weight = nn.Parameter(torch.tensor(0.5))
        self.aggregation = CostAggregation()
        self.refinement_head = RefinementHead(fine_count, refinement_width)
        self.refiner = PointRefiner(radius)
        self.flow_head = FlowHead()

    def forward(
        self,
        visible: Tensor,
        thermal: Tensor,
        xy: Tensor | None = None,
        normals: Tensor | None = None,
        executor: Executor = SERIAL,
    ) -> Prediction:
        """The one forward pass of training, every device and export.

        Args:
            visible: (B, 1, H, W) float32 in any unit, with sides that are multiples of 32.
            thermal: Likewise, in the same coordinate frame.
            xy: (B, N, 2) visible points. By default they are detected.
            normals: (B, H / 16, W / 16, 2) unit vectors across the epipolar lines, if known.
            executor: Schedules and times the stages.
        """
        with executor.measure("describe"):
            extract_visible, extract_thermal = self.encoder.create_jobs(visible, thermal)
            (thermal_features, keys), (visible_features, queries) = executor.run_parallel(
                partial(self._describe_image, extract_thermal, arrange_keys),
                partial(self._describe_image, extract_visible, arrange_queries),
            )
            features = visible_features, thermal_features
        with executor.measure("search"):
            tile_costs = correlate_tiles(queries, keys, executor)
            # From here on most operations are too small to split, so independent ones overlap.
            get_features = executor.submit_job(partial(self._arrange_features, *features))
            get_keypoints = executor.submit_job(
                partial(self._select_keypoints, visible, xy, executor)
            )
            wide = self.wide_search(tile_costs, None if normals is None else normals[:, ::4, ::4])
            volume = self._search_windows(wide, get_features(), visible.shape[2:], executor)
            keypoints = get_keypoints()
        with executor.measure("locate"):
            refine_points = partial(self.refiner, self.refinement_head, volume, executor)
            points = executor.map_chunks(refine_points, CHUNK_POINTS, keypoints.xy)
        descriptors = (each[..., : self.descriptor_count] for each in features)
        return Prediction(keypoints, points, volume, *descriptors)

    def compute_field(
        self, prediction: Prediction, is_valid: Tensor, executor: Executor = SERIAL
    ) -> Tensor:
        """The dense field of `FlowHead`, from the (B, N) detected keypoints that `is_valid`."""
        volume = prediction.volume
        centers = repeat_cells(volume.centers, TILE, *volume.costs.shape[1:3])
        centers = centers.permute(0, 3, 1, 2)[:, :, None].float().contiguous()
        costs = WindowCosts(volume.costs.detach(), centers, self.radius)
        return self.flow_head(prediction.points.detach(), is_valid, costs, executor)

    def score_patches(self, patches: Tensor) -> Tensor:
        """(N, 2, 64, 64) -> (N,) how far the cost near zero displacement exceeds the mean cost."""
        features = self.encoder(patches[:, :1], patches[:, 1:])
        visible, thermal = (each[..., : self.descriptor_count] for each in features)
        centers = torch.zeros(len(patches), 2, 2, 2, dtype=torch.int32, device=patches.device)
        queries, keys = arrange_tiles(visible), add_zero_border(thermal)
        costs = correlate_windows(queries, keys, centers, PATCH_SEARCH_RADIUS).mean((1, 2))
        is_central = make_square_offsets(PATCH_SEARCH_RADIUS, patches.device).abs().amax(1) <= 1
        return costs.masked_fill(~is_central, -torch.inf).amax(1) - costs.mean(1)

    def list_displacements(self, centers: Tensor) -> Tensor:
        """(..., D, 2) cells: the displacements of the windows around (..., 2) centers."""
        return decode_displacement(self.refiner.window_indices, centers[..., None, :], self.radius)

    def _select_keypoints(
        self, visible: Tensor, xy: Tensor | None, executor: Executor
    ) -> Keypoints:
        with executor.measure("keypoints"):
            return self.detector(visible) if xy is None else Keypoints(xy, xy[..., 0].isfinite())

    def _describe_image(
        self, extract_features: Callable[[], Tensor], arrange: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """An image's features, and their arrangement for the wide search."""
        features = extract_features()
        return features, arrange(features[..., : self.wide_count])

    def _arrange_features(self, visible: Tensor, thermal: Tensor) -> FineFeatures:
        (queries, visible_fine), (keys, thermal_fine) = (
            each.tensor_split([self.descriptor_count], dim=-1) for each in (visible, thermal)
        )
        fine = visible_fine.contiguous(), thermal_fine.contiguous()
        return FineFeatures(arrange_tiles(queries), add_zero_border(keys), *fine)

    def _search_windows(
        self, wide: WideResult, features: FineFeatures, shape: torch.Size, executor: Executor
    ) -> CostVolume:
        """The costs in the windows that the wide search centers. `shape` is in pixels."""
        queries, keys, *fine = features
        get_log_prior = executor.submit_job(
            partial(self._compute_log_prior, wide, queries.shape[1:3])
        )
        centers = repeat_cells(wide.centers, 2, *queries.shape[1:3])
        costs = correlate_windows(queries, keys, centers, self.radius, executor)
        get_rivals = executor.submit_job(partial(self.rival_detector, wide, shape))
        pooled, log_prior = self.aggregation.pool_costs(costs), get_log_prior()
        is_in_band = log_prior > EXCLUDED_LOGIT / 2
        posterior, peak_ratio = executor.run_parallel(
            partial(self.aggregation, pooled, log_prior),
            partial(measure_peak_ratio, pooled.regional.detach(), is_in_band, self.radius),
        )
        return CostVolume(wide, get_rivals(), costs, pooled, posterior, centers, peak_ratio, *fine)

    def _compute_log_prior(self, wide: WideResult, tile_shape: torch.Size) -> Tensor:
        """(B, H / 32, W / 32, D) for the displacements of each tile's window."""
        cells = self.list_displacements(wide.centers)
        mass = wide.mass.gather(3, index_wide_displacements(cells).long())
        log_prior = self.prior_weight * (mass + 0.02).log()
        if wide.band is not None:
            log_prior = log_prior + wide.band.compute_log_prior(STRIDE * cells.float())
        return repeat_cells(log_prior, 2, *tile_shape)


def compute_raw_score(points: Tensor) -> Tensor:
    """(...) from (..., 5) `Prediction.points`. An imprecise match is likelier to be wrong."""
    return points[..., 2] - SIGMA_PENALTY * points[..., 3] - points[..., 4]
