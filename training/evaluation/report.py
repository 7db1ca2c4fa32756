"""The tables of `crossband evaluate`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
import torch

from crossband.errors import CrossbandError
from crossband.models.cae import Cae, CodeCae
from crossband.models.dense import DenseMatchNet
from crossband.models.inference.optimization import optimize_network
from crossband.models.matching.config import Preset, ScorerName, Spectrum
from crossband.models.matching.matcher import Matcher
from crossband.models.matching.preprocessing import Image
from crossband.models.matching.scorers import load_checkpoints
from crossband.training.data.cache import read_samples
from crossband.training.data.datasets import Sample, select_evenly, validate_samples
from crossband.training.data.realignment import realign_array
from crossband.training.evaluation import cae_report, verification
from crossband.training.evaluation.matching import evaluate_matcher

FIGURE_COLUMNS = 16

Row = dict[str, Any]


def load_test_pairs(samples: list[Sample], limit: int) -> list[Image]:
    """Load up to `limit` pairs; from the test split alone, if the data set has one."""
    selected = select_evenly([sample for sample in samples if sample.is_test] or samples, limit)
    validate_samples(selected)
    return [pair for _, pair, _ in read_samples(selected)]


class Evaluator:
    """Measures one scorer's weights on (H, W, 4) pairs. The arguments are the Matcher's."""

    def __init__(
        self,
        scorer: ScorerName,
        preset: Preset | None,
        spectrum: Spectrum,
        weights: Path | None,
        device: str,
    ) -> None:
        self.scorer, self.preset = scorer, preset
        self.matcher = Matcher(
            None, scorer, device, weights=weights, preset=preset, spectrum=spectrum
        )
        self.device = torch.device(self.matcher.device)
        self.locator, self.checkpoint = load_checkpoints(scorer, preset, spectrum, weights)
        self.network = optimize_network(self.checkpoint.network, self.device)

    def encode_figure(self, pairs: list[Image]) -> bytes:
        """Return a PNG of the CAE's decoded patches."""
        size = self.checkpoint.patch_size
        batches = verification.generate_patch_pairs(pairs, size, FIGURE_COLUMNS)
        patches = torch.cat([torch.empty(0), *(positives for positives, _ in batches)])
        if not len(patches):
            raise CrossbandError(f"no pair has a SIFT keypoint with a whole {size} px patch")
        selected = patches[:: max(len(patches) // FIGURE_COLUMNS, 1)][:FIGURE_COLUMNS]
        figure = cae_report.draw_decoded_patches(cast(Cae, self.network), selected.to(self.device))
        return cv2.imencode(".png", figure)[1].tobytes()

    def generate_tables(
        self, pairs: list[Image], keypoint_limit: int | None
    ) -> Iterator[tuple[str, list[Row]]]:
        """Yield each table's title and rows."""

        def apply(metric: verification.PatchMetric) -> tuple[np.ndarray, np.ndarray]:
            size = self.checkpoint.patch_size
            batches = verification.generate_patch_pairs(pairs, size, keypoint_limit)
            return verification.apply_metric(batches, metric, self.device)

        if isinstance(self.network, Cae | CodeCae):
            distances = apply(partial(cae_report.compute_distances, self.network))
            yield "Distances", cae_report.tabulate_distances(*distances)
            yield "By SSIM threshold", cae_report.tabulate_thresholds(*distances)
        scores = apply(verification.get_patch_metric(self.network, self.scorer))
        threshold = self.checkpoint.metadata.decisions[self.scorer].raw_threshold
        accuracy = verification.compute_classification_metrics(*scores, threshold)["accuracy"]
        sift_row = _make_verification_row(
            "SIFT", *apply(verification.compute_sift_similarity), None
        )
        yield (
            "Patch verification",
            [_make_verification_row(self.scorer, *scores, accuracy), sift_row],
        )
        if self.preset != "paper":
            locator = optimize_network(cast(DenseMatchNet, self.locator.network), self.device)
            results = evaluate_matcher(self.matcher, [realign_array(p, locator) for p in pairs])
            yield "Matching", [{"pairs": len(pairs), **results.summarize()}]
            yield "Reliability", list(results.tabulate_reliability())


def _make_verification_row(
    method: str, positives: np.ndarray, negatives: np.ndarray, accuracy: float | None
) -> Row:
    return {
        "method": method,
        "keypoints": len(positives),
        "fpr95_percent": verification.compute_fpr95(positives, negatives),
        "accuracy": accuracy,
    }
