"""Patch verification, as the papers measure it."""

from collections.abc import Callable, Iterable, Iterator

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from crossband.errors import CrossbandError
from crossband.images import compute_intensity_range
from crossband.models.dense import DenseMatchNet
from crossband.models.matching.keypoints import detect_sift_keypoints
from crossband.models.matching.preprocessing import Image
from crossband.models.patches import PatchNetwork, crop_patches
from crossband.training.data.cache import get_visible_gray

BATCH_SIZE = 100

PatchMetric = Callable[[Tensor], Tensor]  # (N, 2, S, S) visible and thermal patches -> (N, ...)


def generate_patch_pairs(
    pairs: Iterable[Image], size: int, keypoint_limit: int | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of positive and of negative patch pairs, each (N, 2, size, size).

    Every SIFT keypoint with a whole patch, up to `keypoint_limit` an image, gives a positive. Its
    negative takes the thermal patch of a random keypoint at least `size` pixels away.
    """
    rng = np.random.default_rng(0)
    for pair in pairs:
        gray = get_visible_gray(pair)
        xy = detect_sift_keypoints(gray)
        xy = xy[((xy >= size / 2) & (xy < np.subtract(gray.shape[::-1], size / 2 + 1))).all(axis=1)]
        visible, thermal = _normalize_image(gray), _normalize_image(pair[..., 3])
        selected = rng.permutation(xy)[:keypoint_limit]
        for start in range(0, len(selected), BATCH_SIZE):
            positive_xy = selected[start : start + BATCH_SIZE]
            distant = np.abs(positive_xy[:, None] - xy).max(axis=2) >= size
            negative_xy = xy[(distant * rng.random(distant.shape, np.float32)).argmax(axis=1)]
            if (usable := distant.any(axis=1)).any():
                anchor, positive, negative = (
                    crop_patches(image, torch.from_numpy(points[usable])[None], size)[0]
                    for image, points in (
                        (visible, positive_xy),
                        (thermal, positive_xy),
                        (thermal, negative_xy),
                    )
                )
                yield torch.stack([anchor, positive], dim=1), torch.stack([anchor, negative], dim=1)


def get_patch_metric(network: nn.Module, scorer: str) -> PatchMetric:
    """Return the function with which the named scorer scores isolated patches."""
    if isinstance(network, PatchNetwork):
        return network.select_scorer(scorer)
    assert isinstance(network, DenseMatchNet)
    return network.score_patches


@torch.no_grad()
def apply_metric(
    batches: Iterable[tuple[Tensor, Tensor]], metric: PatchMetric, device: torch.device
) -> tuple[np.ndarray, np.ndarray]:
    """Return `metric` of all the positives, and of all the negatives."""
    values = [[metric(half.to(device)).float().cpu().numpy() for half in both] for both in batches]
    if not values:
        raise CrossbandError("no pair has two SIFT keypoints that are a whole patch apart")
    positives, negatives = (np.concatenate(half) for half in zip(*values, strict=True))
    return positives, negatives


def compute_classification_metrics(
    positives: np.ndarray, negatives: np.ndarray, threshold: float
) -> dict[str, float]:
    """Return precision, recall, F-measure and accuracy when scores >= `threshold` are accepted."""
    true_count, false_count = (
        int((positives >= threshold).sum()),
        int((negatives >= threshold).sum()),
    )
    return {
        "precision": true_count / max(true_count + false_count, 1),
        "recall": true_count / len(positives),
        "f": 2 * true_count / (true_count + false_count + len(positives)),
        "accuracy": (true_count + len(negatives) - false_count) / (len(positives) + len(negatives)),
    }


def find_most_accurate_threshold(positives: np.ndarray, negatives: np.ndarray) -> float:
    thresholds = np.quantile(np.concatenate([positives, negatives]), np.linspace(0, 1, 201))
    metrics = [compute_classification_metrics(positives, negatives, t) for t in thresholds]
    return float(thresholds[np.argmax([row["accuracy"] for row in metrics])])


def compute_fpr95(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Return the percentage of negatives accepted at the threshold that gives 95% recall."""
    return 100 * float((negatives >= np.quantile(positives, 0.05)).mean())


def compute_sift_similarity(patches: Tensor) -> Tensor:
    """Return minus the distance between upright SIFT descriptors that each span a whole patch."""
    count, _, size, _ = patches.shape
    column = (255 * patches.flatten(0, 2)).round().byte().cpu().numpy()
    # A descriptor spans 7.5 keypoint sizes, so none reads the next patch of the column.
    centers = [cv2.KeyPoint(size / 2, (n + 0.5) * size, size / 7.5, 0) for n in range(2 * count)]
    descriptors = torch.from_numpy(cv2.SIFT.create().compute(column, centers)[1])
    return -(descriptors[0::2] - descriptors[1::2]).norm(dim=1)


def _normalize_image(gray: Image) -> Tensor:
    """(H, W) -> (1, 1, H, W) float32 in 0..1."""
    low, span = compute_intensity_range(gray)
    return ((torch.from_numpy(gray.astype(np.float32)) - low) / span).clamp_(0, 1)[None, None]
