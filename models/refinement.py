"""From the cost volume to each point's sub-pixel displacement, confidence and sigma."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossband.models.cost_volume import (
    SIZE_MULTIPLE,
    PooledCosts,
    Posterior,
    decode_displacement,
    encode_displacement,
)
from crossband.models.encoder import CELL_CENTER, STRIDE
from crossband.models.executor import Executor
from crossband.models.layers import (
    gather_cells,
    gather_containing_cells,
    gather_values,
    index_cells,
    index_containing_cells,
    interpolate_cells,
    make_square_offsets,
    zero_parameters,
)
from crossband.models.rivals import WideRivals, compute_rival_penalty
from crossband.models.wide_search import BLOCK, WideResult, index_wide_displacements

PATCH = 4  # cells a side, 8 pixels apart, whose costs the head reads
CONTEXT = 6  # cells a side, 16 pixels apart, whose probabilities it reads
COST_FEATURES = 9 * PATCH**2  # the head's first inputs; the fine channels' products follow
UNIQUENESS_FEATURES = 30
HEAD_CHUNK_POINTS = 700


class CostVolume(NamedTuple):
    """Matching costs of one batch, for the D displacements of each window."""

    wide: WideResult
    rivals: WideRivals
    costs: Tensor  # (B, H / 8, W / 8, D)
    pooled: PooledCosts
    posterior: Posterior
    centers: Tensor  # (B, H / 32, W / 32, 2) of each tile's window
    peak_ratio: Tensor  # (B, H / 32, W / 32, 1)
    visible_fine: Tensor  # (B, H / 8, W / 8, C)
    thermal_fine: Tensor  # (B, H / 4, W / 4, C)

    def interpolate_logits(self, xy: Tensor) -> Tensor:
        """(B, N, D) logits of each displacement at (B, N, 2) visible points."""
        return interpolate_cells(self.posterior.logits, _to_context_cells(xy))[:, :, 0]


class Neighborhood(NamedTuple):
    """The cells around each point, which do not depend on its displacement."""

    blocks: Tensor  # (B, N, 4) flat indices of the wide search's blocks
    patch: Tensor  # (B, N, PATCH ** 2) of the cells of stride 8
    context: Tensor  # (B, N, CONTEXT ** 2) of the cells of stride 16
    patch_origin: Tensor  # (B, N, 2) the patch's first cell, in cells of stride 4
    fraction: Tensor  # (B, N, 2) the point's position between the patch's central cells
    visible_fine: Tensor  # (B, N, PATCH ** 2, C)


class Peak(NamedTuple):
    """Each point's best displacement."""

    best: Tensor  # (B, N, 1) its index in the window
    cells: Tensor  # (B, N, 2) in whole cells of stride 4
    fraction: Tensor  # (B, N, 2) cells to add
    adjacent: Tensor  # (B, N, 9) the indices of the 3x3 displacements around it
    log_probability: Tensor  # (B, N, 9) of those


class RefinementHead(nn.Module):
    """A match's features -> a correction in pixels, the logit that it is right, and log sigma."""

    def __init__(self, fine_count: int, width: int) -> None:
        super().__init__()
        feature_count = COST_FEATURES + PATCH**2 * fine_count + CONTEXT**2 + 9 + 2 + 2
        self.first, self.second = nn.Linear(feature_count, width), nn.Linear(width, width)
        self.last, self.sigma = nn.Linear(width // 2, 3), nn.Linear(width // 2, 1)
        self.uniqueness = nn.Linear(UNIQUENESS_FEATURES, width, bias=False)
        self.uniqueness_weight = nn.Parameter(torch.tensor(3.0))
        zero_parameters(self.uniqueness)
        zero_parameters(self.sigma)

    def forward(self, uniqueness: Tensor, *features: Tensor) -> Tensor:
        dtype = self.first.weight.dtype
        hidden = self.first(torch.cat(features, dim=-1).to(dtype))
        hidden = hidden.add_(self.uniqueness(uniqueness.to(dtype))).relu_()
        # Gated, since a correction is a gradient weighted by its reliability.
        hidden = F.glu(self.second(hidden).add_(hidden))
        correction, logit = self.last(hidden).float().split(2, dim=-1)
        logit = logit + self.uniqueness_weight * uniqueness[..., :1]
        return torch.cat([correction, logit, self.sigma(hidden).float()], dim=-1)


class PointRefiner(nn.Module):
    """Selects each point's peak, and gathers the head's inputs there. It has no weights."""

    window_indices: Tensor
    adjacent_offsets: Tensor
    adjacent_indices: Tensor
    rival_mask: Tensor

    def __init__(self, radius: int) -> None:
        super().__init__()
        self.radius, cpu = radius, torch.device("cpu")
        cells, offsets = make_square_offsets(radius, cpu).int(), make_square_offsets(1, cpu)
        adjacent = encode_displacement(cells[:, None] + offsets.long(), radius)
        rival_mask = torch.zeros(len(cells), len(cells)).scatter_(1, adjacent, -1e3)
        self.register_buffer("window_indices", cells + radius, persistent=False)
        self.register_buffer("adjacent_offsets", offsets, persistent=False)
        self.register_buffer("adjacent_indices", adjacent, persistent=False)
        self.register_buffer("rival_mask", rival_mask, persistent=False)

    def forward(
        self, head: RefinementHead, volume: CostVolume, executor: Executor, xy: Tensor
    ) -> Tensor:
        """`Prediction.points` for (B, N, 2) visible points."""
        get_neighborhood = executor.submit_job(partial(_index_neighborhood, volume, xy))
        tiles = index_containing_cells(volume.centers, xy, SIZE_MULTIPLE)
        peak = self._select_peak(volume.interpolate_logits(xy), gather_cells(volume.centers, tiles))
        neighborhood = get_neighborhood()
        features, (uniqueness, penalty) = executor.run_parallel(
            partial(_gather_patch_features, volume, neighborhood, peak),
            partial(self._measure_uniqueness, volume, xy, tiles, neighborhood.blocks, peak),
        )
        output = executor.map_chunks(head, HEAD_CHUNK_POINTS, uniqueness, *features)
        displacement = output[..., :2] + STRIDE * (peak.cells + peak.fraction)
        return torch.cat([displacement, output[..., 2:], penalty], dim=-1)

    def _measure_uniqueness(
        self, volume: CostVolume, xy: Tensor, tiles: Tensor, blocks: Tensor, peak: Peak
    ) -> tuple[Tensor, Tensor]:
        """The head's (B, N, UNIQUENESS_FEATURES) inputs, and the (B, N, 1) penalty for rivals."""
        # An odd displacement lies between two steps of the wide search.
        channels = index_wide_displacements(torch.stack([peak.cells, peak.cells + 1], dim=2))
        local_costs = gather_containing_cells(volume.pooled.local, xy, SIZE_MULTIPLE // 2)
        costs = torch.stack([local_costs, gather_cells(volume.pooled.regional, tiles)], dim=2)
        features = _gather_wide_features(volume.wide, blocks, channels[..., :1])
        features += self._compare_with_rivals(costs, peak)
        peak_ratio = gather_cells(volume.peak_ratio, tiles)
        penalty = compute_rival_penalty(volume.rivals, peak_ratio, blocks, channels)
        return torch.cat(features, dim=-1), penalty

    def _select_peak(self, logits: Tensor, centers: Tensor) -> Peak:
        """Of (B, N, D) logits, in the windows around (B, N, 2) centers."""
        index = logits.max(-1).indices
        cells = decode_displacement(gather_cells(self.window_indices, index), centers, self.radius)
        adjacent = gather_cells(self.adjacent_indices, index)
        log_probability = logits.log_softmax(-1).gather(2, adjacent)
        probability = log_probability.exp()  # softmax is slow over so few values
        fraction = probability @ self.adjacent_offsets / probability.sum(-1, keepdim=True)
        return Peak(index[..., None].int(), cells, fraction, adjacent, log_probability)

    def _compare_with_rivals(self, costs: Tensor, peak: Peak) -> list[Tensor]:
        """Features of the peak among each point's (B, N, 2, D) local and regional costs.

        Repetitions within one step of the wide search show as rival peaks in the window.
        """
        rival = (costs + gather_cells(self.rival_mask, peak.best)).amax(-1)
        around_peak = costs.gather(3, peak.adjacent[:, :, None].expand(-1, -1, 2, -1))
        highest, mean = around_peak.amax(-1), costs.mean(-1)
        rival_ratio = ((rival - mean) / (highest - mean).clamp(min=1e-3)).amin(-1, keepdim=True)
        return [
            around_peak[:, :, 0, 4:5] / 8,  # index 4 is the peak itself
            rival[..., :1] / 8,
            (around_peak - highest[..., None]).flatten(2) / 4,
            rival_ratio.detach().clamp(max=1.5),
        ]


def _gather_wide_features(wide: WideResult, blocks: Tensor, channel: Tensor) -> list[Tensor]:
    """Of a (B, N, 1) displacement in (B, N, 4) blocks. The first is its log probability."""
    log_mass = (gather_values(wide.mass, blocks, channel) + 1e-3).log()
    relative_costs = gather_values(wide.relative_costs, blocks, channel)
    return [log_mass.amax(-1, keepdim=True), log_mass / 3, relative_costs]


def _index_neighborhood(volume: CostVolume, xy: Tensor) -> Neighborhood:
    blocks = index_cells(volume.wide.mass, (xy / BLOCK - 0.5).floor().int(), 2)
    position = (xy - CELL_CENTER) / (2 * STRIDE)
    corner = position.floor()
    first = corner.int() - (PATCH // 2 - 1)
    patch = index_cells(volume.costs, first, PATCH)
    context_first = _to_context_cells(xy).floor().int() - (CONTEXT // 2 - 1)
    context = index_cells(volume.posterior.probability, context_first, CONTEXT)
    visible_fine = gather_cells(volume.visible_fine, patch)
    return Neighborhood(blocks, patch, context, 2 * first, position - corner, visible_fine)


def _gather_patch_features(volume: CostVolume, cells: Neighborhood, peak: Peak) -> list[Tensor]:
    """How well the cells around each point agree with its peak."""
    thermal_patch = index_cells(volume.thermal_fine, cells.patch_origin + peak.cells, PATCH, step=2)
    products = cells.visible_fine * gather_cells(volume.thermal_fine, thermal_patch)
    probability = gather_values(volume.posterior.probability, cells.context, peak.best)
    return [
        gather_values(volume.costs, cells.patch, peak.adjacent.int()) / 16,
        products.flatten(2).float(),
        (probability + 1e-3).log() / 3,
        peak.log_probability / 4,
        peak.fraction,
        cells.fraction,
    ]


def _to_context_cells(xy: Tensor) -> Tensor:
    """Pixels -> cells of stride 16."""
    return (xy - CELL_CENTER - STRIDE) / (4 * STRIDE)
