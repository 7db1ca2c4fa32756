"""The CAE paper's tables, and its figure of decoded patches."""

import cv2
import numpy as np
import torch
from torch import Tensor

from crossband.models.cae import APPROACHES, Cae, CodeCae
from crossband.models.matching.preprocessing import Image
from crossband.models.patches import compute_ssim
from crossband.training.evaluation.verification import compute_classification_metrics

DISTANCES = ("rmse", "psnr_db", "ssim", "emd")
SSIM_THRESHOLDS = (0.6, 0.7, 0.8)
ZOOM, LABEL_WIDTH = 3, 210  # of the figure


def compute_distances(cae: Cae | CodeCae, patches: Tensor) -> Tensor:
    """Return (N, APPROACHES, DISTANCES). RMSE is in 0..1, and EMD in 8-bit levels."""
    images, rows = cae.decode_patches(patches), []
    for names in APPROACHES.values():
        first, second = (images[name] for name in names)
        rmse = (first - second).square().mean((1, 2, 3)).sqrt()
        # In one dimension, the optimal transport between histograms pairs the sorted values.
        emd = (first.flatten(1).sort().values - second.flatten(1).sort().values).abs().mean(1)
        psnr = -20 * rmse.clamp(min=1e-5).log10()
        rows.append(torch.stack([rmse, psnr, compute_ssim(first, second), 255 * emd], dim=1))
    return torch.stack(rows, dim=1)


def tabulate_distances(positives: np.ndarray, negatives: np.ndarray) -> list[dict]:
    """Return the means of two `compute_distances` results, a row for each approach."""
    return [
        {"approach": approach, "pairs": label, **dict(zip(DISTANCES, means.tolist(), strict=True))}
        for label, values in (("similar", positives), ("dissimilar", negatives))
        for approach, means in zip(APPROACHES, values.mean(axis=0), strict=True)
    ]


def tabulate_thresholds(positives: np.ndarray, negatives: np.ndarray) -> list[dict]:
    """Return how well each approach separates two `compute_distances` results by SSIM."""
    ssim = DISTANCES.index("ssim")
    return [
        {"approach": approach, "threshold": threshold}
        | compute_classification_metrics(
            positives[:, row, ssim], negatives[:, row, ssim], threshold
        )
        for row, approach in enumerate(APPROACHES)
        for threshold in SSIM_THRESHOLDS
    ]


def draw_decoded_patches(cae: Cae | CodeCae, patches: Tensor) -> Image:
    """Return a labeled row for each input and each decoder, with a column for each patch pair."""
    rows = []
    for name, images in cae.decode_patches(patches).items():
        strip = (255 * torch.cat(list(images[:, 0]), dim=1)).byte().cpu().numpy()
        row = np.pad(strip.repeat(ZOOM, 0).repeat(ZOOM, 1), ((0, 4), (LABEL_WIDTH, 0)))
        rows.append(cv2.putText(row, name, (8, 54), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (255,)))
    return np.vstack(rows)
