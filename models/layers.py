"""Building blocks that the networks share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

MAX_ACTIVATION = 6.0  # activations are clipped to it, so 8-bit inference needs no calibration


class ConstantsModule(nn.Module):
    """Has tensors that depend only on its weights and on shapes, which inference can cache."""

    compute_constants: Callable[..., Any]


class ConvUnit(nn.Module):
    """Convolution, BatchNorm and a clipped ReLU unless `linear`. Inputs: 0..MAX_ACTIVATION."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 3,
        stride: int = 1,
        *,
        padded: bool = True,
        linear: bool = False,
    ) -> None:
        super().__init__()
        padding = kernel // 2 if padded else 0
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bias=linear)
        self.norm = None if linear else nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        return x if self.norm is None else F.hardtanh(self.norm(x), 0.0, MAX_ACTIVATION)

    def fuse_batch_norm(self) -> nn.Conv2d:
        return self.conv if self.norm is None else fuse_conv_bn_eval(self.conv, self.norm)


def disable_autocast(like: Tensor) -> AbstractContextManager:
    """For float32 arithmetic in training. Inference skips the context, which is slow to enter."""
    kind = like.device.type
    is_enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_enabled else nullcontext()


def to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def columns_to_channels(x: Tensor, count: int) -> Tensor:
    """View (B, 1, H, W) as (B, count, H, W / count), since one channel convolves slowly."""
    return x[:, 0].unflatten(2, (-1, count)).permute(0, 3, 1, 2)


def make_square_offsets(radius: float, device: torch.device) -> Tensor:
    """The ((2 * radius + 1) ** 2, 2) float xy offsets of a square, in row-major order."""
    offsets = torch.arange(-radius, radius + 1, device=device, dtype=torch.float32)
    return torch.stack(torch.meshgrid(offsets, offsets, indexing="xy"), dim=-1).flatten(0, 1)


def repeat_cells(grid: Tensor, factor: int, height: int, width: int) -> Tensor:
    """Enlarge (B, h, w, C) by repetition, and crop it to (B, height, width, C)."""
    blocks = grid[:, :, None, :, None].expand(-1, -1, factor, -1, factor, -1)
    return blocks.flatten(3, 4).flatten(1, 2)[:, :height, :width]


def index_cells(grid: Tensor, first_xy: Tensor, size: int, step: int = 1) -> Tensor:
    """Flat indices (B, N, size * size) into a (B, h, w, C) batch of grids, clamped to each grid.

    They are the cells, `step` apart, of the squares that start at the (B, N, 2) integer `first_xy`.
    """
    batch_size, height, width, _ = grid.shape
    offsets = torch.arange(0, size * step, step, dtype=first_xy.dtype, device=grid.device)[:, None]
    images = torch.arange(batch_size, dtype=first_xy.dtype, device=grid.device)[:, None, None]
    x, y = first_xy.mT.contiguous().split(1, dim=1)  # with N last, the sums vectorize
    columns = (x + offsets).clamp_(0, width - 1).add_(images, alpha=height * width)
    rows = (y + offsets).clamp_(0, height - 1)
    return torch.add(columns[:, None], rows[:, :, None], alpha=width).flatten(1, 2).mT.contiguous()


def gather_cells(grid: Tensor, cells: Tensor) -> Tensor:
    """All channels of some cells: (...) flat indices -> (..., C)."""
    return grid.flatten(0, -2).index_select(0, cells.flatten()).view(*cells.shape, grid.shape[-1])


def index_containing_cells(grid: Tensor, xy: Tensor, stride: int) -> Tensor:
    """Flat indices (B, N) of the cells, `stride` pixels a side, that contain (B, N, 2) pixels.

    It equals `index_cells` with a `size` of 1, in half the operations.
    """
    batch_size, height, width, _ = grid.shape
    x, y = (xy / stride).int().unbind(-1)
    images = torch.arange(batch_size, dtype=x.dtype, device=grid.device)[:, None]
    rows = y.clamp(0, height - 1).add_(images, alpha=height)
    return x.clamp(0, width - 1).add_(rows, alpha=width)


def gather_containing_cells(grid: Tensor, xy: Tensor, stride: int) -> Tensor:
    """Their (B, N, C) values."""
    return gather_cells(grid, index_containing_cells(grid, xy, stride))


def interpolate_cells(grid: Tensor, position: Tensor, size: int = 1, step: int = 1) -> Tensor:
    """Bilinear (B, N, size * size, C) samples: `index_cells` for fractional (B, N, 2) positions."""
    corner = position.floor()
    x_weight, y_weight = (position - corner)[:, :, None].split(1, dim=-1)
    corners = corner[:, None] + (make_square_offsets(0.5, grid.device) + 0.5)[:, None]
    cells = index_cells(grid, corners.flatten(1, 2).int(), size, step)
    # On a CPU, a gather of whole cells is faster than grid_sample.
    a, b, c, d = gather_cells(grid, cells).unflatten(1, (4, -1)).unbind(1)
    return a.lerp(c, y_weight).lerp_(b.lerp(d, y_weight), x_weight)


def gather_values(grid: Tensor, cells: Tensor, channels: Tensor) -> Tensor:
    """Some channels of some cells: (B, N, K) and (B, N, J) indices -> (B, N, J * K)."""
    index = (cells[..., None, :] * grid.shape[3] + channels[..., None]).flatten(2)
    return grid.flatten().index_select(0, index.flatten()).view(index.shape)


def zero_parameters(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
