"""The directions of a trained encoder's descriptors that carry its matching cost."""

import torch
from torch import Tensor

from crossband.frames import Image
from crossband.models.dense import DenseMatchNet
from crossband.training.data.cache import get_visible_gray

CROP_MULTIPLE = 16


@torch.no_grad()
def sample_features(network: DenseMatchNet, pairs: list[Image]) -> list[Tensor]:
    """The visible and the thermal features (N, C) of the same N cells of (H, W, 4) `pairs`."""
    features: list[list[Tensor]] = [[], []]
    for pair in pairs:
        height, width = (side - side % CROP_MULTIPLE for side in pair.shape[:2])
        for modality, gray in enumerate((get_visible_gray(pair), pair[..., 3])):
            image = torch.from_numpy(gray[:height, :width]).float()[None, None]
            cells = network.encoder.eval().extract_features(image, modality, subsampled=True)
            features[modality].append(cells.flatten(0, 2))
    return [torch.cat(each) for each in features]


def fit_projections(visible: Tensor, thermal: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A (count, C) matrix for each side's (N, C) values, which best preserve all dot products.

    It is the truncated SVD of `visible @ thermal.T`, without forming that matrix.
    """
    factors = [torch.linalg.qr(each / len(each) ** 0.5, "r").R for each in (visible, thermal)]
    left, values, right = torch.linalg.svd(factors[0] @ factors[1].T)
    gain = values[:count, None].clamp(min=1e-12).rsqrt()
    return gain * right[:count] @ factors[1], gain * left.T[:count] @ factors[0]
