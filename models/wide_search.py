"""The wide search: which displacement each block of the image has.

It centers the fine search's windows. Repeating structure divides a block's probability among its
aliases. A true displacement outside the search region takes the probability from all inside it.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossband.models.cost_volume import TILE, NeighborVote, SpatialFilter
from crossband.models.encoder import STRIDE
from crossband.models.executor import Executor
from crossband.models.layers import disable_autocast, make_square_offsets

WIDE_STEP = 2 * STRIDE  # pixels between two displacements
WIDE_RADIUS = 14  # displacements to each side
WIDE_SIZE = 2 * WIDE_RADIUS + 1
BLOCK = 2 * TILE * WIDE_STEP  # pixels a side
NEAR_RADIUS, NEAR_PRIOR = 24, 4.0  # pixels; a window is centered farther only at these odds
EPIPOLAR_BAND = 8.2  # pixels to each side of the line; at 7, a rolled rig loses matches
ON_LINE_BONUS = 0.3  # breaks the tie between aliases in favor of no offset
EXCLUDED_LOGIT = -20.0
# Aliases differ in cost by where they fall between steps. Above this fraction of the best cost
# they count as equal. It is not learned, since the cross-entropy would raise it to 1.
SATURATION = 0.7
CHUNK_ROWS = 8  # of tiles
_CORNERS = (0, 0), (0, 2), (2, 0), (2, 2)


class EpipolarBand(NamedTuple):
    """The displacements that depth can cause, given the pair's offset across the lines."""

    normals: Tensor  # (B, H / BLOCK, W / BLOCK, 2) unit vectors across the epipolar lines
    offset: Tensor  # (B, 1, 1, 1) pixels

    def compute_log_prior(self, displacements: Tensor) -> Tensor:
        """(B, H / BLOCK, W / BLOCK, D) for (..., D, 2) displacements in pixels."""
        across = (self.normals[..., None, :] @ displacements.mT)[..., 0, :]
        # The offset may be an alias's, so the band always includes the calibrated line.
        lowest = (self.offset - EPIPOLAR_BAND).clamp(max=-WIDE_STEP / 2)
        highest = (self.offset + EPIPOLAR_BAND).clamp(min=WIDE_STEP / 2)
        return (across - across.clamp(lowest, highest)).abs_().sign_() * EXCLUDED_LOGIT


class WideResult(NamedTuple):
    """Volumes are (B, H / BLOCK, W / BLOCK, WIDE_SIZE ** 2), with sides rounded up."""

    centers: Tensor  # (B, H / BLOCK, W / BLOCK, 2) int32, in cells of stride 4
    logits: Tensor
    mass: Tensor  # the posterior probability within about one step of each displacement
    relative_costs: Tensor  # 1 at each block's best displacement, and 0 on average
    support: Tensor  # (B, 1, 1, WIDE_SIZE ** 2) the weighted fraction of blocks at each
    band: EpipolarBand | None
    band_prior: Tensor | None  # its log prior


def index_wide_displacements(cells: Tensor) -> Tensor:
    """The volumes' channels (...) for (..., 2) integer displacements in cells of stride 4."""
    x, y = (cells // 2 + WIDE_RADIUS).clamp(0, WIDE_SIZE - 1).unbind(-1)
    return y * WIDE_SIZE + x


class NeighborSum(nn.Module):
    """The sum over each displacement's 3x3 neighborhood, in flat form, which vectorizes best."""

    has_left_neighbor: Tensor

    def __init__(self) -> None:
        super().__init__()
        has_left_neighbor = torch.arange(WIDE_SIZE**2 + 1) % WIDE_SIZE > 0
        self.register_buffer("has_left_neighbor", has_left_neighbor.float(), persistent=False)

    def forward(self, volume: Tensor) -> Tensor:
        side, mask = WIDE_SIZE, self.has_left_neighbor
        flat = F.pad(volume, [side + 1] * 2)
        flat = (flat[..., : -2 * side] + flat[..., 2 * side :]).add_(flat[..., side:-side])
        return flat[..., 1:-1].addcmul(flat[..., :-2], mask[:-1]).addcmul_(flat[..., 2:], mask[1:])


class WideSearch(nn.Module):
    displacements: Tensor
    near_prior: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.pool = SpatialFilter(4, stride=2, gain=2)
        self.vote_weight = nn.Parameter(torch.tensor(1.3))
        self.local_vote, self.sum_neighbors = NeighborVote(3), NeighborSum()
        displacements = WIDE_STEP * make_square_offsets(WIDE_RADIUS, torch.device("cpu"))
        near_prior = torch.where(displacements.abs().amax(1) <= NEAR_RADIUS, NEAR_PRIOR, 1)
        self.register_buffer("displacements", displacements, persistent=False)
        self.register_buffer("near_prior", near_prior, persistent=False)

    def forward(self, tile_costs: Tensor, normals: Tensor | None) -> WideResult:
        """Search `correlate_tiles`'s costs. `normals`: as `EpipolarBand.normals`, if known."""
        with disable_autocast(tile_costs):
            costs = self.pool(tile_costs.float())
            costs = costs - costs.mean(-1, keepdim=True)
            best = costs.amax(-1, keepdim=True) + 1e-3
            evidence, weights = costs.minimum(SATURATION * best), best.detach().flatten(1)[:, None]
            weights = weights / weights.sum(2, keepdim=True)
            band, band_prior, center_prior = None, None, self.near_prior
            if normals is not None:
                vote = self._compute_vote(_average_blocks(evidence.softmax(-1), weights))
                band = self._estimate_band((evidence + vote).softmax(-1), normals)
                band_prior = band.compute_log_prior(self.displacements)
                evidence = evidence + band_prior
                # Along a line, far displacements are published too. Training pads with zeros.
                center_prior = center_prior.where(~normals.flatten(1).any(1).view(-1, 1, 1, 1), 1)
            probability = evidence.softmax(-1)
            support = _average_blocks(probability, weights)
            votes = self.local_vote(self.sum_neighbors(probability)) + self._compute_vote(support)
            logits = evidence + votes
            mass = self.sum_neighbors(logits.softmax(-1))
            center = (self.sum_neighbors(mass.detach()) * center_prior).max(-1).indices
            centers = (self.displacements[center] / STRIDE).int()
        return WideResult(centers, logits, mass, costs / best, support.detach(), band, band_prior)

    def _compute_vote(self, support: Tensor) -> Tensor:
        return self.vote_weight * (100 * self.sum_neighbors(support)).log1p()

    def _estimate_band(self, probability: Tensor, normals: Tensor) -> EpipolarBand:
        """Time skew on a turning rig, or a bump, displaces a whole pair across the lines."""
        offsets = self.displacements[:WIDE_SIZE, 0]
        across = self.displacements @ normals.mean((1, 2))[..., None]
        weights = (1.5 - (across - offsets).abs() / WIDE_STEP).clamp(0, 1)
        weights = weights * probability.mean((1, 2))[..., None]  # (B, D, offsets)
        support = weights.sum(1, keepdim=True)
        best = (support * (1 + ON_LINE_BONUS * (offsets == 0))).argmax(2, keepdim=True)
        centroids = across.mT @ weights / (support + 1e-9)
        return EpipolarBand(normals, centroids.gather(2, best)[..., None].detach())


def _average_blocks(volume: Tensor, weights: Tensor) -> Tensor:
    """(B, 1, 1, D), with (B, 1, blocks) weights that sum to 1."""
    return (weights @ volume.flatten(1, 2))[:, None]


def arrange_queries(visible: Tensor) -> Tensor:
    """(B, rows, columns, 4C): four of the (B, H / 8, W / 8, C) cells stand for a tile of 32 px.

    The tiles are padded to even counts.
    """
    bottom, right = (side % (2 * TILE) for side in visible.shape[1:3])  # each is 0 or TILE
    visible = F.pad(visible, [0, 0, 0, right, 0, bottom])
    return torch.cat([visible[:, 1 + y :: TILE, 1 + x :: TILE] for y, x in _CORNERS], dim=-1)


def arrange_keys(thermal: Tensor) -> Tensor:
    """Likewise for each cell of stride 8, from (B, H / 4, W / 4, C)."""
    thermal = _halve_axis(_halve_axis(thermal, 1), 2)
    # Centered, so that the zeros outside the image have each query's mean cost.
    thermal = (thermal - thermal.mean((1, 2), keepdim=True)) / 16
    # Key (y, x) holds the thermal cells (y - WIDE_RADIUS, x - 3) + (0 or 2, 0 or 2).
    bottom = thermal.shape[1] % (2 * TILE)
    thermal = F.pad(thermal, [0, 0, 3, 3, WIDE_RADIUS, WIDE_RADIUS + bottom])
    rows, columns = thermal.shape[1] - 2, thermal.shape[2] - 2
    return torch.cat([thermal[:, y : y + rows, x : x + columns] for y, x in _CORNERS], dim=-1)


def _halve_axis(grid: Tensor, axis: int) -> Tensor:
    """The even cells after a filter of (1, 2, 1), with zeros before the first."""
    even, odd = grid.unflatten(axis, (-1, 2)).unbind(axis + 1)
    halved, count = torch.add(odd, even, alpha=2), odd.shape[axis] - 1
    halved.narrow(axis, 1, count).add_(odd.narrow(axis, 0, count))
    return halved


def correlate_tiles(queries: Tensor, keys: Tensor, executor: Executor) -> Tensor:
    """Costs (B, rows, columns, WIDE_SIZE ** 2) of the tiles, from the two arrangements."""
    columns = keys.shape[2]
    bands = keys[:, 1:].unfold(1, WIDE_SIZE, TILE).permute(0, 1, 4, 2, 3).flatten(2, 3).mT
    tile_x = TILE * torch.arange(queries.shape[2], device=keys.device)
    offsets = torch.arange(-WIDE_RADIUS, WIDE_RADIUS + 1, device=keys.device)
    key_x = (tile_x[:, None, None] + offsets + 4).clamp(0, columns - 1)

    def correlate_rows(queries: Tensor, bands: Tensor) -> Tensor:
        products = (queries @ bands).unflatten(3, (WIDE_SIZE, columns))
        return products.gather(4, key_x.expand(*products.shape[:4], -1)).flatten(3)

    return executor.map_chunks(correlate_rows, CHUNK_ROWS, queries, bands)
