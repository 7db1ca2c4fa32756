"""Dense features that agree between a visible and a thermal image."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from crossband.documents import StrictModel
from crossband.models.layers import (
    MAX_ACTIVATION,
    ConstantsModule,
    ConvUnit,
    columns_to_channels,
    disable_autocast,
    to_channels_last,
)

STRIDE = 4  # pixels a feature cell; cell j is centered on pixel STRIDE * j + CELL_CENTER
CELL_CENTER = (STRIDE - 1) / 2
VISIBLE, THERMAL = 0, 1

Width = Annotated[int, Field(ge=1, le=512)]


class EncoderShape(StrictModel):
    """The fields that every architecture with this encoder has in a checkpoint."""

    filters: Width = 32
    # By default `filters`. A thermal image has less detail, and its encoder sets the latency.
    thermal_filters: Width | None = None
    widths: tuple[Width, Width, Width] = (32, 48, 64)
    # The channels that the heads read, which bound the features' rank. By default widths[1].
    output_width: Width | None = None

    @property
    def channel_counts(self) -> dict[str, int]:
        widths = {f"widths[{index}]": width for index, width in enumerate(self.widths)}
        output_width = self.output_width or self.widths[1]
        filters = {"filters": self.filters, "thermal_filters": self.thermal_filters or self.filters}
        return filters | {"output_width": output_width} | widths

    def build_trunk(self) -> "Trunk":
        return Trunk(self.widths, self.channel_counts["output_width"])

    def build_stem(self, modality: int) -> nn.Sequential:
        count = self.channel_counts["thermal_filters" if modality == THERMAL else "filters"]
        return nn.Sequential(ContrastStem(count), ConvUnit(count, self.widths[0]))


class ContrastStem(ConstantsModule):
    """Unsigned responses of zero-sum filters, divided by their local mean.

    The output is invariant to the input's offset, gain and polarity, so 8-bit, raw 16-bit and
    black-hot frames need no rescaling, and a hot object attenuates only its own neighborhood.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        taper = torch.hann_window(2 * STRIDE + 2, periodic=False)[1:-1]
        noise = F.avg_pool2d(torch.randn(channels, 1, 2 * STRIDE + 1, 2 * STRIDE + 1), 2, 1)
        self.filters = nn.Parameter(noise * taper * taper[:, None])

    def compute_constants(self) -> Tensor:
        filters = self.filters - self.filters.mean((2, 3), keepdim=True)
        return columns_to_channels(filters, STRIDE)

    def forward(self, image: Tensor) -> Tensor:
        """(B, 1, H, W) in any unit -> (B, channels, H / 4, W / 4) in 0..MAX_ACTIVATION."""
        with disable_autocast(image):
            image = F.pad(image, [STRIDE // 2] * 4, mode="replicate")
            image = image.sub_(image[..., ::16, ::16].mean((2, 3), keepdim=True))
            image, filters = columns_to_channels(image, STRIDE), self.compute_constants()
            response = F.conv2d(image, filters, stride=(STRIDE, 1)).abs_()
            level = _compute_box_mean(response.mean(1, keepdim=True))
            # A floor keeps flat regions from being amplified; a geometric mean ignores hot ones.
            level = level + 1e-2 * level.mean((2, 3), keepdim=True) + 1e-12
            floor = 0.3 * level.log().mean((2, 3), keepdim=True).exp()
            return response.mul_(1.5 / (level + floor)).clamp_(max=MAX_ACTIVATION)


def _compute_box_mean(x: Tensor, size: int = 5) -> Tensor:
    x = F.pad(x, [size // 2] * 4, mode="replicate")
    for _ in range(2):  # along the columns of x and of its transpose: far faster than avg_pool2d
        x = x.unfold(2, size, 1).mean(-1).mT.contiguous()
    return x


class Trunk(nn.Module):
    """A small U-Net over strides 4, 8 and 16."""

    def __init__(self, widths: tuple[int, int, int], out_channels: int) -> None:
        super().__init__()
        fine, middle, coarse = widths
        self.out_channels = out_channels
        self.down_8 = nn.Sequential(ConvUnit(fine, middle, stride=2), ConvUnit(middle, middle))
        self.down_16 = nn.Sequential(
            ConvUnit(middle, coarse, stride=2),
            ConvUnit(coarse, coarse),
            ConvUnit(coarse, middle, 1),
        )
        self.up_8 = nn.Sequential(ConvUnit(2 * middle, middle, 1), ConvUnit(middle, fine))
        self.up_4 = ConvUnit(2 * fine, out_channels, 1)

    def forward(self, at_4: Tensor, subsampled: bool = False) -> Tensor:
        """`subsampled`: compute only the even rows and columns of the result."""
        at_8 = self.down_8(at_4)
        at_8 = self.up_8(_concatenate_upsampled(at_8, self.down_16(at_8)))
        if subsampled:
            return self.up_4(torch.cat([to_channels_last(at_4[..., ::2, ::2]), at_8], dim=1))
        return self.up_4(_concatenate_upsampled(at_4, at_8))


def _concatenate_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    return torch.cat([fine, F.interpolate(coarse, scale_factor=2.0)], dim=1)


class Encoder(nn.Module):
    """A stem and a head for each modality, around one shared trunk."""

    def __init__(self, shape: EncoderShape, out_channels: int) -> None:
        super().__init__()
        self.stems = nn.ModuleList(map(shape.build_stem, (VISIBLE, THERMAL)))
        self.trunk = shape.build_trunk()
        self.heads = nn.ModuleList(
            ConvUnit(self.trunk.out_channels, out_channels, 1, linear=True) for _ in range(2)
        )
        # With equal initial weights, the two modalities' features correlate from the first step.
        for visible, thermal in (self.stems, self.heads):
            _copy_shared_channels(visible, thermal)

    def forward(self, visible: Tensor, thermal: Tensor) -> list[Tensor]:
        """Visible features (B, H / 8, W / 8, C) and thermal ones (B, H / 4, W / 4, C)."""
        return [job() for job in self.create_jobs(visible, thermal)]

    def create_jobs(self, visible: Tensor, thermal: Tensor) -> list[Callable[[], Tensor]]:
        """`forward` as two independent functions, which a caller may run in parallel."""
        if not self.training:
            return [
                partial(self.extract_features, visible, VISIBLE, subsampled=True),
                partial(self.extract_features, thermal, THERMAL),
            ]
        # One batch, so that the trunk's BatchNorm statistics cover both modalities.
        stems = torch.cat([self.stems[VISIBLE](visible), self.stems[THERMAL](thermal)])
        visible, thermal = self.trunk(stems).chunk(2)
        return [
            partial(self._apply_head, visible[..., ::2, ::2], VISIBLE),
            partial(self._apply_head, thermal, THERMAL),
        ]

    def extract_features(self, image: Tensor, modality: int, subsampled: bool = False) -> Tensor:
        """(B, 1, H, W), sides multiples of 16 -> (B, H / 4, W / 4, C), or H / 8 by W / 8."""
        return self._apply_head(self.trunk(self.stems[modality](image), subsampled), modality)

    def _apply_head(self, features: Tensor, modality: int) -> Tensor:
        return self.heads[modality](features).permute(0, 2, 3, 1)


@torch.no_grad()
def _copy_shared_channels(source: nn.Module, target: nn.Module) -> None:
    for values, parameter in zip(source.parameters(), target.parameters(), strict=True):
        shared = tuple(
            slice(min(sizes)) for sizes in zip(values.shape, parameter.shape, strict=True)
        )
        parameter[shared] = values[shared]
