"""Patch networks whose encoders run once over each image, not once for each patch."""

import torch
from pydantic import Field
from torch import Tensor, nn

from crossband.models.encoder import CELL_CENTER, STRIDE, EncoderShape, Width
from crossband.models.layers import (
    ConvUnit,
    disable_autocast,
    gather_cells,
    index_cells,
    interpolate_cells,
    make_square_offsets,
)
from crossband.models.patches import PatchNetwork, combine_ssim_moments

CODE_SIDE = 8  # a patch's code has CODE_SIDE x CODE_SIDE positions
CODE_STEP = 2  # feature cells between those positions
CODE_REACH = CODE_STEP * (CODE_SIDE - 1) // 2  # feature cells from a code's center to its corner


class EncoderArchitecture(EncoderShape):
    """The convolutional encoder of each modality, shaped as the dense one that initializes it."""

    code_channels: Width = 16
    # Isolated patches are compared at their best alignment within this many pixels.
    tolerance_px: int = Field(default=4, ge=0, le=16, multiple_of=STRIDE)


class CodeNetwork(PatchNetwork):
    """Two encoders that share no weights. Subclasses define how two codes are compared."""

    patch_size = CODE_SIDE * CODE_STEP * STRIDE

    def __init__(self, architecture: EncoderArchitecture) -> None:
        super().__init__()
        self.tolerance_px = architecture.tolerance_px
        self.encoders = nn.ModuleList(_build_encoder(architecture, index) for index in range(2))

    def train(self, mode: bool = True) -> "CodeNetwork":
        """The encoders keep their BatchNorm statistics, which must fit both patches and images."""
        super().train(mode)
        self.encoders.eval()
        return self

    def forward(self, patches: Tensor) -> Tensor:
        return self.compare_patch_features(
            self.extract_features(patches[:, :1], 0), self.extract_features(patches[:, 1:], 1)
        )

    def extract_features(self, image: Tensor, modality: int) -> Tensor:
        """(B, 1, H, W) -> (B, H / 4, W / 4, code_channels) float32 in 0..1."""
        return self.encoders[modality](image).permute(0, 2, 3, 1).contiguous().float().sigmoid()

    def compare_features(
        self, visible: Tensor, thermal: Tensor, visible_xy: Tensor, thermal_xy: Tensor
    ) -> Tensor:
        # Both points move to where the visible code needs no interpolation: at most 2 px.
        cell = ((visible_xy - CELL_CENTER) / STRIDE).round()
        thermal_xy = thermal_xy + (STRIDE * cell + CELL_CENTER - visible_xy)
        cells = index_cells(visible, cell.int() - CODE_REACH, CODE_SIDE, CODE_STEP)
        visible_codes = gather_cells(visible, cells).unflatten(2, (CODE_SIDE, CODE_SIDE))
        return self.compare_codes(visible_codes, sample_codes(thermal, thermal_xy))

    def compare_patch_features(self, visible: Tensor, thermal: Tensor) -> Tensor:
        """Return (N,) scores for the features of N patch pairs, each at its best alignment."""
        radius = self.tolerance_px // STRIDE
        offsets = STRIDE * make_square_offsets(radius, visible.device)
        thermal_codes = self.sample_patch_codes(thermal, offsets)
        visible_codes = self.sample_patch_codes(visible).expand_as(thermal_codes)
        return self.compare_codes(visible_codes, thermal_codes).amax(1)

    def sample_patch_codes(self, features: Tensor, offsets: Tensor | None = None) -> Tensor:
        """Return the codes of N patches at their center, or at (K, 2) offsets from it."""
        center_xy = torch.full_like(features[:, :1, :2, 0], (self.patch_size - 1) / 2)
        return sample_codes(features, center_xy if offsets is None else center_xy + offsets)

    def compare_codes(self, visible: Tensor, thermal: Tensor) -> Tensor:
        """Return (B, N) raw scores of (B, N, CODE_SIDE, CODE_SIDE, C) codes."""
        raise NotImplementedError


def sample_codes(features: Tensor, xy: Tensor) -> Tensor:
    """Interpolate (B, h, w, C) features around (B, N, 2) pixels into (B, N, 8, 8, C) codes."""
    first = (xy - CELL_CENTER) / STRIDE - CODE_REACH
    codes = interpolate_cells(features, first, CODE_SIDE, CODE_STEP)
    return codes.unflatten(2, (CODE_SIDE, CODE_SIDE))


def compute_code_ssim(first: Tensor, second: Tensor, all_pairs: bool = False) -> Tensor:
    """Return the SSIM (B, N) over all values of (B, N, ...) codes; (B, N, N) with `all_pairs`."""
    with disable_autocast(first):
        first, second = first.flatten(2), second.flatten(2)
        size = first.shape[2]
        if all_pairs:
            product = first @ second.mT
            first, second = first[:, :, None], second[:, None]
        else:
            product = torch.linalg.vecdot(first, second)
        square_sum = first.norm(dim=-1).square() + second.norm(dim=-1).square()
        return combine_ssim_moments(
            first.mean(-1), second.mean(-1), square_sum / size, product / size
        )


def _build_encoder(architecture: EncoderArchitecture, modality: int) -> nn.Sequential:
    stem, trunk = architecture.build_stem(modality), architecture.build_trunk()
    head = ConvUnit(trunk.out_channels, architecture.code_channels, 1, linear=True)
    return nn.Sequential(stem, trunk, head)
