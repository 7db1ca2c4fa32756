"""The two-channel convolutional autoencoder (CAE)."""

from copy import copy
from itertools import pairwise
from typing import ClassVar, Literal

from torch import Tensor, nn
from torch.nn import functional as F

from crossband.documents import StrictModel
from crossband.models.layers import MAX_ACTIVATION, ConvUnit
from crossband.models.patch_codes import CodeNetwork, EncoderArchitecture, compute_code_ssim
from crossband.models.patches import PatchNetwork, Preprocessing, compute_ssim, preprocess_patches

# The two images that each of the paper's approaches compares.
APPROACHES = {
    "1": ("visible", "thermal"),
    "2": ("visible, decoded", "thermal, decoded"),
    "3a": ("visible", "to visible by MSE"),
    "3b": ("visible, decoded", "to visible by MSE"),
    "4a": ("visible", "to visible by DSSIM"),
    "4b": ("visible, decoded", "to visible by DSSIM"),
}
DECODER_WIDTH = 32


class CaeArchitecture(StrictModel):
    """With `encoder`, a CodeCae; without, the paper's layers."""

    kind: Literal["cae"] = "cae"
    scorers: ClassVar = ("cae", "cae-4b")
    preprocessing: Literal["unit", "standard", "edges"] = "edges"  # of what the decoders produce
    encoder: EncoderArchitecture | None = None

    def build(self) -> "Cae | CodeCae":
        return (
            CodeCae(self.preprocessing, self.encoder) if self.encoder else Cae(self.preprocessing)
        )


class _Decoding(PatchNetwork):
    """A network that is also the `cae-4b` scorer, which compares two decoded patches."""

    decodes_both = False

    def select_scorer(self, scorer: str) -> PatchNetwork:
        network = copy(self)
        network.decodes_both = scorer == "cae-4b"
        return network


class CodeCae(CodeNetwork, _Decoding):
    """Scores by the SSIM of the two encoders' codes, so the decoders are not needed to match."""

    def __init__(self, preprocessing: Preprocessing, encoder: EncoderArchitecture) -> None:
        super().__init__(encoder)
        self.preprocessing = preprocessing
        self.visible_decoder = _build_decoder(encoder.code_channels, 1)
        self.thermal_decoder = _build_decoder(encoder.code_channels, 3)

    def compare_codes(self, visible: Tensor, thermal: Tensor) -> Tensor:
        if not self.decodes_both:
            return compute_code_ssim(visible, thermal)
        decoded = self.decode_codes(visible, thermal)
        return compute_ssim(*(decoded[name] for name in APPROACHES["4b"])).view(visible.shape[:2])

    def decode_codes(self, visible: Tensor, thermal: Tensor) -> dict[str, Tensor]:
        """Decode (B, N, 8, 8, C) codes into (B * N, 1, 32, 32) patches, named as in APPROACHES."""
        visible, thermal = (
            F.pixel_shuffle(
                decoder(MAX_ACTIVATION * codes.flatten(0, 1).permute(0, 3, 1, 2)), 2
            ).sigmoid()
            for decoder, codes in ((self.visible_decoder, visible), (self.thermal_decoder, thermal))
        )
        names = "thermal, decoded", "to visible by MSE", "to visible by DSSIM"
        decoded = dict(zip(names, thermal.float().split(1, dim=1), strict=True))
        return decoded | {"visible, decoded": visible.float()}

    def preprocess_targets(self, patches: Tensor) -> Tensor:
        """Return what the decoders reconstruct: the patches, halved and preprocessed."""
        return preprocess_patches(F.avg_pool2d(patches, 2), self.preprocessing)

    def decode_patches(self, patches: Tensor) -> dict[str, Tensor]:
        """Return the preprocessed patches and each decoded form, named as in APPROACHES."""
        visible, thermal = self.preprocess_targets(patches).split(1, dim=1)
        codes = (
            self.sample_patch_codes(self.extract_features(image, modality))
            for modality, image in enumerate(patches.split(1, dim=1))
        )
        return {"thermal": thermal, **self.decode_codes(*codes), "visible": visible}


class Cae(_Decoding):
    """The paper's four autoencoders: one for each modality, and thermal to visible by each loss.

    It scores by approach 4a, or by 4b as the `cae-4b` scorer.
    """

    patch_size = 32

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.visible = _build_autoencoder()
        self.thermal = _build_autoencoder()
        self.multimodal_mse = _build_autoencoder()
        self.multimodal_dssim = _build_autoencoder()

    def forward(self, patches: Tensor) -> Tensor:
        visible, thermal = self.preprocess_targets(patches).split(1, dim=1)
        reference = self.visible(visible) if self.decodes_both else visible
        return compute_ssim(reference, self.multimodal_dssim(thermal))

    def preprocess_targets(self, patches: Tensor) -> Tensor:
        """Return what the autoencoders take and reconstruct."""
        return preprocess_patches(patches, self.preprocessing)

    def decode_patches(self, patches: Tensor) -> dict[str, Tensor]:
        """Return the preprocessed patches and each decoded form, named as in APPROACHES."""
        visible, thermal = self.preprocess_targets(patches).split(1, dim=1)
        return {
            "thermal": thermal,
            "thermal, decoded": self.thermal(thermal),
            "to visible by MSE": self.multimodal_mse(thermal),
            "to visible by DSSIM": self.multimodal_dssim(thermal),
            "visible, decoded": self.visible(visible),
            "visible": visible,
        }


def _build_decoder(code_channels: int, image_count: int) -> nn.Sequential:
    """8x8 codes -> 16x16 cells, each with the logits of 2x2 pixels of every image."""
    return nn.Sequential(
        ConvUnit(code_channels, DECODER_WIDTH),
        nn.Upsample(scale_factor=2),
        ConvUnit(DECODER_WIDTH, DECODER_WIDTH // 2),
        ConvUnit(DECODER_WIDTH // 2, 4 * image_count, linear=True),
    )


def _build_autoencoder() -> nn.Sequential:
    """(N, 1, 32, 32) -> a 4x4x16 code -> (N, 1, 32, 32) in 0..1."""

    def build_stage(conv: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
        return [conv, nn.BatchNorm2d(conv.out_channels), nn.ELU()]

    layers = build_stage(nn.Conv2d(1, 96, 3, padding=1))
    for inputs, outputs in pairwise((96, 64, 32, 16)):
        layers += [nn.MaxPool2d(2), *build_stage(nn.Conv2d(inputs, outputs, 3, padding=1))]
    for inputs, outputs in pairwise((16, 32, 64, 96)):
        layers += [
            nn.Upsample(scale_factor=2),
            *build_stage(nn.ConvTranspose2d(inputs, outputs, 3, 1, 1)),
        ]
    return nn.Sequential(*layers, nn.ConvTranspose2d(96, 1, 3, 1, 1), nn.Sigmoid())
