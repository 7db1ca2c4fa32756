"""2ChNet: a learned metric that takes the two patches as the channels of one image."""

from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from crossband.documents import StrictModel
from crossband.models.layers import MAX_ACTIVATION, ConvUnit
from crossband.models.patch_codes import CodeNetwork, EncoderArchitecture
from crossband.models.patches import PatchNetwork, Preprocessing, preprocess_patches

INITIAL_COUPLING = 0.02


class TwoChNetArchitecture(StrictModel):
    """With `encoder`, a CodeTwoChNet; without, the layers of Aguilera et al. 2016."""

    kind: Literal["2chnet"] = "2chnet"
    scorers: ClassVar = ("2chnet",)
    preprocessing: Preprocessing = "standard"  # without `encoder` only
    reduced: bool = False  # without `encoder` only
    encoder: EncoderArchitecture | None = None

    def build(self) -> "TwoChNet | CodeTwoChNet":
        if self.encoder:
            return CodeTwoChNet(self.encoder)
        return TwoChNet(self.preprocessing, self.reduced)


class CodeTwoChNet(CodeNetwork):
    """2ChNet with its early layers applied to each image separately, so that patches share them.

    The joint layers take the two codes stacked as channels.
    """

    def __init__(self, encoder: EncoderArchitecture) -> None:
        super().__init__(encoder)
        channels = encoder.code_channels
        units = [
            ConvUnit(2 * channels, 4 * channels, 1),
            ConvUnit(4 * channels, 32, stride=2),
            ConvUnit(32, 64, padded=False),
            ConvUnit(64, 1, 2, padded=False, linear=True),
        ]
        # The initial metric is near the sum of |v + t| - |v - t|, a correlation of the two codes.
        # In each layer, the first half of the channels rises with it and the second half falls.
        mixing = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [-1.0, 1.0]])
        units[0].conv.weight.data += torch.kron(mixing, torch.eye(channels))[..., None, None]
        for unit in units[1:]:
            weight = unit.conv.weight.data
            rows, columns = (1 - 2 * (2 * torch.arange(n) // n) for n in weight.shape[:2])
            weight += INITIAL_COUPLING * torch.outer(rows, columns)[..., None, None]
        self.layers = nn.Sequential(*units)

    def compare_codes(self, visible: Tensor, thermal: Tensor) -> Tensor:
        stacked = torch.cat([visible, thermal], dim=-1).flatten(0, 1).mul_(MAX_ACTIVATION)
        return self.layers(stacked.permute(0, 3, 1, 2)).float().view(visible.shape[:2])


class TwoChNet(PatchNetwork):
    """The layers of Aguilera et al. 2016. A positive score means a match.

    `reduced` drops the third convolution: our reconstruction of a layer list that the 2ChNet
    paper gives only in a figure.
    """

    patch_size = 64

    def __init__(self, preprocessing: Preprocessing, reduced: bool) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        # ConvUnit needs unsigned input, so zero-mean patches get the paper's plain layers.
        quantizable = preprocessing != "zero-mean"
        self.gain = MAX_ACTIVATION if quantizable else 1.0

        def build_unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
            if quantizable:
                return ConvUnit(inputs, outputs, kernel, stride, padded=False)
            return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride), nn.ReLU())

        layers = [build_unit(2, 96, 7, 3), nn.MaxPool2d(2), build_unit(96, 192, 5), nn.MaxPool2d(2)]
        if not reduced:
            layers.append(build_unit(192, 256, 3))
        inputs, side = (192, 3) if reduced else (256, 1)
        metric = ConvUnit(inputs, 1, side, padded=False, linear=True)
        self.layers = nn.Sequential(*layers, metric if quantizable else metric.conv)

    def forward(self, patches: Tensor) -> Tensor:
        preprocessed = self.gain * preprocess_patches(patches, self.preprocessing)
        return self.layers(preprocessed).flatten().float()
