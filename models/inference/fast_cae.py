"""The CAE paper's autoencoder, rearranged to give the same result with fewer operations."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from crossband.models.layers import to_channels_last


class FoldedAutoencoder(nn.Module):
    """BatchNorm and upsampling are folded in, and pooling comes before each ELU."""

    def __init__(self, layers: nn.Sequential, dtype: torch.dtype) -> None:
        super().__init__()
        folded: list[nn.Module] = []
        for layer in list(layers)[:-1]:
            if isinstance(layer, nn.BatchNorm2d):
                conv = folded.pop()
                assert isinstance(conv, nn.Conv2d | nn.ConvTranspose2d)
                folded.append(fuse_conv_bn_eval(conv, layer, isinstance(conv, nn.ConvTranspose2d)))
            elif isinstance(layer, nn.ConvTranspose2d) and isinstance(folded[-1], nn.Upsample):
                folded[-1] = _fuse_upsampling(layer)
            elif isinstance(layer, nn.MaxPool2d):
                folded.insert(-1, layer)  # ELU is monotonic, so the two commute
            else:
                folded.append(nn.ELU(inplace=True) if isinstance(layer, nn.ELU) else layer)
        *body, upsampling, _, output = folded
        assert isinstance(upsampling, nn.ConvTranspose2d) and isinstance(output, nn.ConvTranspose2d)
        self.layers, self.dtype = (
            nn.Sequential(*body, _FusedOutputLayers(upsampling, output)).to(dtype),
            dtype,
        )
        for parameter in self.layers.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.to(memory_format=torch.channels_last)

    def forward(self, patches: Tensor) -> Tensor:
        return self.layers(patches.to(self.dtype)).float().sigmoid()


def _fuse_upsampling(conv: nn.ConvTranspose2d) -> nn.ConvTranspose2d:
    """Merge 2x upsampling and a 3x3 kernel into a 4x4 kernel of stride 2, at 4/9 the cost."""
    fused = deepcopy(conv)
    fused.kernel_size, fused.stride = (4, 4), (2, 2)
    fused.weight.data = 4 * F.avg_pool2d(F.pad(conv.weight, [1, 1, 1, 1]), 2, stride=1)
    return fused


class _FusedOutputLayers(nn.Module):
    """The last two layers as plain convolutions, which are faster, with no image between them.

    Cell k of the 17 between them holds pixels 2k - 1 and 2k of each axis as separate channels.
    """

    def __init__(self, upsampling: nn.ConvTranspose2d, output: nn.ConvTranspose2d) -> None:
        super().__init__()
        assert upsampling.bias is not None and output.bias is not None
        pixels = [(y, x) for y in range(2) for x in range(2)]
        kernel = upsampling.weight.transpose(0, 1)
        self.expand_weight = nn.Parameter(
            torch.cat([kernel[..., y::2, x::2].flip(2, 3) for y, x in pixels])
        )
        self.expand_bias = nn.Parameter(upsampling.bias.repeat(4))
        # Each output pixel's 3x3 kernel, zero-padded to the 4x4 pixels of 2x2 cells.
        kernel = output.weight.transpose(0, 1).flip(2, 3)
        padded = torch.cat([F.pad(kernel, [x, 1 - x, y, 1 - y]) for y, x in pixels])
        self.output_weight = nn.Parameter(
            torch.cat([padded[..., y::2, x::2] for y, x in pixels], dim=1)
        )
        self.output_bias = nn.Parameter(output.bias.repeat(4))

    def forward(self, x: Tensor) -> Tensor:
        x = F.elu_(F.conv2d(to_channels_last(x), self.expand_weight, self.expand_bias, padding=1))
        pixels = x.unflatten(1, (2, 2, -1))  # those beyond the patch are the next layer's padding
        pixels[:, 0, :, :, 0] = pixels[:, 1, :, :, -1] = 0
        pixels[:, :, 0, :, :, 0] = pixels[:, :, 1, :, :, -1] = 0
        return F.pixel_shuffle(F.conv2d(x, self.output_weight, self.output_bias), 2)
