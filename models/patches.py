"""The interface of the patch networks, and the preprocessing and SSIM that they share."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossband.models.layers import disable_autocast

Preprocessing = Literal["unit", "zero-mean", "standard", "edges"]

SSIM_WINDOW = 7
CHUNK_SIZE = 64  # patch pairs in one forward pass; bounds the memory of the activations


class PatchNetwork(nn.Module):
    """Scores whether a visible and a thermal patch show the same scene point.

    `forward` takes (N, 2, patch_size, patch_size) visible and thermal patches in 0..1 and returns
    (N,) raw scores. The other methods score points of whole images, with fixed shapes only.
    """

    patch_size: int

    def select_scorer(self, scorer: str) -> "PatchNetwork":
        """Return this network, sharing its weights, as the named scorer uses it."""
        return self

    def extract_features(self, image: Tensor, modality: int) -> Tensor:
        """Run the layers that all patches of a (B, 1, H, W) image in 0..1 can share."""
        return image

    def compare_features(
        self, visible: Tensor, thermal: Tensor, visible_xy: Tensor, thermal_xy: Tensor
    ) -> Tensor:
        """Return (B, N) raw scores of (B, N, 2) point pairs, given `extract_features` results."""
        return self.score_cropped_patches(visible, thermal, visible_xy, thermal_xy)

    def score_candidates(
        self, visible: Tensor, thermal: Tensor, visible_xy: Tensor, thermal_xy: Tensor
    ) -> Tensor:
        """Return (B, N) raw scores of (B, N, 2) point pairs of (B, 1, H, W) images in 0..1."""
        features = self.extract_features(visible, 0), self.extract_features(thermal, 1)
        return self.compare_features(*features, visible_xy, thermal_xy)

    def score_cropped_patches(
        self, visible: Tensor, thermal: Tensor, visible_xy: Tensor, thermal_xy: Tensor
    ) -> Tensor:
        """Like `score_candidates`, but by `forward` on each pair of patches, as the papers do."""
        center_xy = visible_xy.floor() + 0.5  # so that only the displacement is rounded
        visible_patches = crop_patches(visible, center_xy, self.patch_size)
        thermal_patches = crop_patches(
            thermal, thermal_xy + center_xy - visible_xy, self.patch_size
        )
        patches = torch.stack([visible_patches, thermal_patches], dim=2).flatten(0, 1)
        scores = [self(chunk) for chunk in patches.split(CHUNK_SIZE)]
        return torch.cat(scores).view(visible_xy.shape[:2])


def crop_patches(image: Tensor, xy: Tensor, size: int) -> Tensor:
    """Return (B, N, size, size) patches of a (B, 1, H, W) image, whose border is replicated.

    Each is centered within half a pixel of one of the (B, N, 2) points.
    """
    batch_size, _, height, width = image.shape
    windows = F.pad(image, [size // 2] * 4, mode="replicate").unfold(2, size, 1).unfold(3, size, 1)
    column, row = (xy + 1).long().unbind(-1)
    index = torch.arange(batch_size, device=image.device)[:, None]
    return windows[:, 0][index, row.clamp(0, height), column.clamp(0, width)]


def preprocess_patches(patches: Tensor, method: Preprocessing) -> Tensor:
    """Normalize each channel of (N, C, S, S) patches in 0..1 separately.

    unit: unchanged (the CAE paper). zero-mean: minus the mean (the 2ChNet paper).
    standard: mean 0.5, with three standard deviations to either end of 0..1.
    edges: gradient magnitude relative to its mean, in 0..1; invariant to polarity.
    """
    if method == "unit":
        return patches
    if method == "edges":
        padded = F.pad(patches, [1, 1, 1, 1], mode="replicate")
        dx = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
        dy = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
        edges = (dx * dx + dy * dy).sqrt()
        return edges / (edges + 2 * edges.mean((2, 3), keepdim=True) + 1e-4)
    centered = patches - patches.mean((2, 3), keepdim=True)
    if method == "zero-mean":
        return centered
    deviation = torch.linalg.vector_norm(centered, dim=(2, 3), keepdim=True) / patches.shape[3]
    return centered.mul_(1 / (6 * deviation + 1e-4)).add_(0.5).clamp_(0, 1)


def compute_ssim(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean SSIM (N,) of (N, 1, S, S) patches in 0..1, over uniform windows."""
    with disable_autocast(first):
        first, second = first.float(), second.float()
        # Two products with a banded matrix are far faster than pooling such small images.
        pixel = torch.arange(first.shape[3], device=first.device)
        offset = pixel[:, None] - pixel[: 1 - SSIM_WINDOW]
        band = ((offset >= 0) & (offset < SSIM_WINDOW)) / SSIM_WINDOW
        moments = torch.cat([first, second, first * first + second * second, first * second], 1)
        return combine_ssim_moments(*((moments @ band).mT @ band).unbind(1)).mean((1, 2))


def combine_ssim_moments(
    first_mean: Tensor, second_mean: Tensor, square_sum: Tensor, product: Tensor
) -> Tensor:
    """Return the SSIM of signals a and b in 0..1 from E[a], E[b], E[a² + b²] and E[ab]."""
    mean_product = first_mean * second_mean
    mean_squares = first_mean * first_mean + second_mean * second_mean
    luminance = (2 * mean_product + 0.01**2) / (mean_squares + 0.01**2)
    structure = (2 * (product - mean_product) + 0.03**2) / (square_sum - mean_squares + 0.03**2)
    return luminance * structure
