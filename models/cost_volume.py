"""The fine search: matching costs in a window of displacements, aggregated over neighbors.

Each tile has its own window center. A displacement of d cells is stored at index
(d + radius) mod (2 * radius + 1) on each axis, so it has the same index in every window that
contains it, and aggregation across tiles needs no realignment.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossband.models.encoder import STRIDE
from crossband.models.executor import SERIAL, Executor
from crossband.models.layers import ConstantsModule, disable_autocast, gather_cells, index_cells

TILE = 4  # visible cells (of stride 8) a side that share one window and one matrix product
SIZE_MULTIPLE = 2 * STRIDE * TILE  # pixels; the sides of the network's input are multiples of it
CHUNK_ROWS = 8  # of tiles


def decode_displacement(index_xy: Tensor, center: Tensor, radius: int) -> Tensor:
    """The displacement in cells that is stored at `index_xy` of the window around `center`."""
    return center - radius + (index_xy - center) % (2 * radius + 1)


def encode_displacement(cells: Tensor, radius: int) -> Tensor:
    """The flat indices (...) at which (..., 2) integer displacements are stored."""
    size = 2 * radius + 1
    x, y = ((cells + radius) % size).unbind(-1)
    return y * size + x


def add_zero_border(thermal: Tensor) -> Tensor:
    """One cell on each side of (B, h, w, C), so that clamped indices read zeros outside it."""
    return F.pad(thermal, [0, 0, 1, 1, 1, 1])


def arrange_tiles(visible: Tensor) -> Tensor:
    """(B, h, w, C) -> (B, h / TILE, w / TILE, TILE ** 2, C)."""
    return visible.unflatten(2, (-1, TILE)).unflatten(1, (-1, TILE)).transpose(2, 3).flatten(3, 4)


def correlate_windows(
    visible: Tensor, thermal: Tensor, centers: Tensor, radius: int, executor: Executor = SERIAL
) -> Tensor:
    """Dot products of each visible cell with the thermal cells in its tile's window.

    Args:
        visible: Descriptors (B, h, w, C) at stride 8, after `arrange_tiles`.
        thermal: (B, 2h + 2, 2w + 2, C) descriptors at stride 4, from `add_zero_border`.
        centers: (B, h / TILE, w / TILE, 2) int32 displacements in thermal cells.
        radius: Thermal cells to each side of a center.

    Returns:
        (B, h, w, (2 * radius + 1) ** 2) float32.
    """
    size, span = 2 * radius + 1, 2 * radius + 2 * TILE - 1
    rows, columns, window, cells = (
        torch.arange(count, dtype=torch.int32, device=visible.device)
        for count in (*centers.shape[1:3], size, TILE)
    )
    tile_xy = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
    origins = 2 * TILE * tile_xy + centers + (1 - radius)
    # Where a query's product for the window's first displacement is, among those of its tile.
    query_starts = cells[:, None] * (2 * span * TILE**2 + TILE) + cells * (2 * TILE**2 + 1)
    key_cells = index_cells(thermal, origins.flatten(1, 2), span).unflatten(1, centers.shape[1:3])
    x, y = ((window - centers[..., None]) % size * TILE**2).unbind(-2)
    offsets = (y[..., None] * span + x[..., None, :]).flatten(3)

    # Few and large operations, since threads contend for the interpreter between small ones.
    def correlate_rows(queries: Tensor, key_cells: Tensor, offsets: Tensor) -> Tensor:
        products = gather_cells(thermal, key_cells) @ queries.mT  # faster than its transpose
        step = (TILE * span) ** 2
        starts = torch.arange(0, products.numel(), step, dtype=torch.int32, device=offsets.device)
        offsets = offsets + starts.view(*offsets.shape[:3], 1)
        index = offsets[:, :, None, :, None] + query_starts[:, None, :, None]
        return products.flatten().index_select(0, index.flatten()).view(index.shape)

    costs = executor.map_chunks(correlate_rows, CHUNK_ROWS, visible, key_cells, offsets)
    return costs.flatten(3, 4).flatten(1, 2).float()


class WindowCosts(NamedTuple):
    """Reads each cell's costs by displacement, in cells. Outside a window they are zero."""

    costs: Tensor  # (B, h, w, (2 * radius + 1) ** 2)
    centers: Tensor  # (B, 2, 1, h, w) of each cell's window
    radius: int

    def gather_nearest(self, displacements: Tensor) -> Tensor:
        """(B, K, h, w) costs at (B, 2, K, h, w) displacements."""
        index, is_inside = self._index_axes(displacements.round())
        return self._gather_costs(*index.unbind(1)) * is_inside.prod(1)

    def interpolate_square(self, displacement: Tensor, radius: int) -> Tensor:
        """Bilinear (B, (2 * radius + 1) ** 2, h, w) costs around (B, 2, h, w) displacements."""
        corner = displacement.floor()
        offsets = torch.arange(-radius, radius + 2, device=corner.device)[:, None, None]
        index, is_inside = self._index_axes(corner[:, :, None] + offsets)
        costs = self._gather_costs(index[:, None, 0], index[:, 1, :, None])
        x_weight, y_weight = (displacement - corner)[:, :, None, None].unbind(1)
        costs = costs * is_inside[:, None, 0]
        costs = costs[:, :, :-1].lerp(costs[:, :, 1:], x_weight) * is_inside[:, 1, :, None]
        return costs[:, :-1].lerp(costs[:, 1:], y_weight).flatten(1, 2)

    def _index_axes(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """The storage index on each axis, and 1 or 0 for whether it is inside the window."""
        size, shifted = 2 * self.radius + 1, cells + self.radius
        index = shifted - size * ((shifted + 0.5) / size).floor()  # `%` is several times slower
        is_inside = (self.radius + 1 - (cells - self.centers).abs()).clamp(0, 1)
        return index.int().clamp(0, size - 1), is_inside

    def _gather_costs(self, x: Tensor, y: Tensor) -> Tensor:
        batch_size, height, width, depth = self.costs.shape
        starts = torch.arange(0, self.costs.numel(), depth, dtype=x.dtype, device=x.device)
        starts = starts.view(batch_size, *[1] * (x.ndim - 3), height, width)
        index = torch.add(starts + x, y, alpha=2 * self.radius + 1)
        return self.costs.flatten().index_select(0, index.flatten()).view(index.shape)


class SpatialFilter(ConstantsModule):
    """One learned positive kernel, shared by all displacements."""

    def __init__(self, size: int, stride: int = 1, gain: float = 1) -> None:
        super().__init__()
        distance = torch.linspace(-1, 1, size).square()
        gaussian = (-distance - distance[:, None]).flatten().softmax(0)
        self.log_kernel = nn.Parameter((gain * gaussian).log())
        self.size, self.stride = size, stride

    def compute_constants(self, depth: int) -> Tensor:
        return self.log_kernel.exp().view(1, 1, self.size, self.size).repeat(depth, 1, 1, 1)

    def forward(self, volume: Tensor) -> Tensor:
        """(B, h, w, D) -> (B, h / stride, w / stride, D)."""
        depth = volume.shape[3]
        kernel, padding = self.compute_constants(depth), (self.size - self.stride) // 2
        with disable_autocast(volume):  # slow to train in bfloat16
            filtered = F.conv2d(
                volume.permute(0, 3, 1, 2), kernel, None, self.stride, padding, groups=depth
            )
        return filtered.permute(0, 2, 3, 1)


class NeighborVote(nn.Module):
    """Turns the neighbors' displacement probabilities into logits to add.

    Probabilities are mixed rather than multiplied, so both sides of a depth edge stay possible.
    """

    def __init__(self, size: int = 5) -> None:
        super().__init__()
        self.spread = SpatialFilter(size, gain=1000)
        self.weight = nn.Parameter(torch.tensor(1.0))

    def forward(self, probability: Tensor) -> Tensor:
        return self.spread(probability).add_(1).log() * self.weight


class PooledCosts(NamedTuple):
    local: Tensor  # (B, H / 16, W / 16, D)
    regional: Tensor  # (B, H / 32, W / 32, D)


class Posterior(NamedTuple):
    probability: Tensor  # (B, H / 16, W / 16, D), after the first vote
    logits: Tensor  # (B, H / 16, W / 16, D), after both


class CostAggregation(nn.Module):
    """Pools costs to stride 16, with one round of votes at stride 32 and one at stride 16."""

    def __init__(self) -> None:
        super().__init__()
        self.pool_16 = SpatialFilter(4, stride=2, gain=0.3)
        self.pool_32 = SpatialFilter(4, stride=2, gain=2)
        self.gather = SpatialFilter(3)
        self.far_vote, self.near_vote = NeighborVote(), NeighborVote()

    def pool_costs(self, costs: Tensor) -> PooledCosts:
        """Of costs at stride 8."""
        at_16 = self.pool_16(costs)
        return PooledCosts(self.gather(at_16), self.pool_32(at_16))

    def forward(self, costs: PooledCosts, log_prior: Tensor) -> Posterior:
        """The prior is at stride 32."""
        local, regional = costs
        far = self.far_vote((regional + log_prior).softmax(-1))
        blocks = local.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)) + log_prior[:, :, None, :, None]
        probability = (blocks + far[:, :, None, :, None]).reshape(local.shape).softmax(-1)
        return Posterior(probability, self.near_vote(probability) + blocks.reshape(local.shape))
