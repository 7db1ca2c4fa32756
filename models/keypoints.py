"""SIFT's detector as fixed-shape tensor code: the strongest extremum in each cell of a grid."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossband.models.layers import columns_to_channels, disable_autocast, to_channels_last

SPACING = 16  # pixels a side of a cell
SIGMAS = [0.8 * 2 ** (level / 3) for level in range(4)]  # Lowe's octave, in halved pixels
KERNEL_RADIUS = 4
MIN_RELATIVE_CONTRAST = 0.25  # of the median cell; an absolute limit would reject night frames
_CELL = SPACING // 2  # in halved pixels


class Keypoints(NamedTuple):
    xy: Tensor  # (B, N, 2); detected ones are one for each cell, in row-major order
    is_valid: Tensor  # (B, N)


class KeypointDetector(nn.Module):
    """Differences of Gaussians on one octave of the halved image.

    Unlike Lowe's detector it keeps extrema on edges and at the octave's ends: they mark
    outlines, which both modalities show.
    """

    kernels: Tensor

    def __init__(self) -> None:
        super().__init__()
        offsets = torch.arange(-KERNEL_RADIUS, KERNEL_RADIUS + 1)
        gaussians = (-0.5 * (offsets / torch.tensor(SIGMAS)[:, None]) ** 2).softmax(1)
        differences = (gaussians[:, :, None] * gaussians[:, None]).diff(dim=0)
        # One output channel for each scale and each column of a cell; see `columns_to_channels`.
        shifted = [F.pad(differences, [column, _CELL - 1 - column]) for column in range(_CELL)]
        kernels = columns_to_channels(torch.stack(shifted, dim=1).flatten(0, 1)[:, None], _CELL)
        self.register_buffer("kernels", to_channels_last(kernels), persistent=False)

    def forward(self, image: Tensor) -> Keypoints:
        """`image`: (B, 1, H, W) float32 in any unit, with sides that are multiples of SPACING."""
        with disable_autocast(image):
            half = image[:, :, 0::2] + image[:, :, 1::2]
            half = half[..., 0::2] + half[..., 1::2]
            level = half[..., ::_CELL, ::_CELL].mean((2, 3), keepdim=True)
            half = F.pad(half - level, [KERNEL_RADIUS] * 4, mode="replicate")
            responses = F.conv2d(columns_to_channels(half, _CELL), self.kernels).abs_()
        fine, middle, coarse = responses.permute(0, 2, 3, 1).chunk(3, dim=3)
        contrast = _suppress_non_maxima(fine.maximum(middle).maximum(coarse).flatten(2))

        cells = contrast.unflatten(2, (-1, _CELL)).unflatten(1, (-1, _CELL)).transpose(2, 3)
        strength, best = cells.flatten(3).max(-1)
        rows, columns = (torch.arange(n, device=image.device) * _CELL for n in best.shape[1:])
        xy = torch.stack([columns + best % _CELL, rows[:, None] + best // _CELL], dim=-1)
        strength = strength.flatten(1)
        median = strength.median(1, keepdim=True).values
        rounding_error = 1e-6 * (level.abs().flatten(1) + strength.amax(1, keepdim=True))
        is_valid = strength > MIN_RELATIVE_CONTRAST * median + rounding_error
        return Keypoints(2 * xy.flatten(1, 2) + 0.5, is_valid)


def _suppress_non_maxima(contrast: Tensor) -> Tensor:
    """Zero all of (B, h, w) but its 3x3 maxima that are two pixels or more from the border."""
    inner = contrast[:, 1:-1, 1:-1]
    maxima = inner[:, :-2].maximum(inner[:, 1:-1]).maximum(inner[:, 2:])
    maxima = maxima[..., :-2].maximum(maxima[..., 1:-1]).maximum(maxima[..., 2:])
    center = inner[:, 1:-1, 1:-1]
    return F.pad((center - maxima).sign_().add_(1).mul_(center), [2] * 4)
