"""Fits a scorer's probability scale and default thresholds on held-out pairs."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, logit
from torch import nn

from crossband.models.checkpoint import Checkpoint
from crossband.models.inference.optimization import optimize_network
from crossband.models.matching.config import ScorerName
from crossband.models.matching.matcher import Matcher
from crossband.models.matching.preprocessing import Image
from crossband.models.metadata import ScoreCalibration
from crossband.models.patch_codes import CodeNetwork
from crossband.training.evaluation import verification
from crossband.training.evaluation.matching import MatchResults, evaluate_matcher

TARGET_PRECISION = 0.97  # the held-out cameras are those trained on; others will do worse
MAX_FALSE_MATCHES = 0.25  # for each unrelated pair
MAX_OCCLUDED_FRACTION = 0.001  # of the matches
MIN_RECALL = 0.6  # relative to the lowest threshold considered
MAX_FALSE_POSITIVE_RATE = 0.04  # of the raw threshold, which the paper preset publishes by
# A patch scorer's candidates are nearly all right, so in the matcher it rejects what only this
# fraction of true patch pairs score below.
MAX_FALSE_NEGATIVE_RATE = 0.03
# Far below the default threshold, many points are right but ambiguous, and would flatten the fit.
MIN_FITTED_DENSE_SCORE = -2.0
_IDENTITY = ScoreCalibration(slope=1, intercept=0, threshold=0)


def fit_score_calibration(
    checkpoint: Checkpoint, scorer: ScorerName, pairs: list[Image], device: torch.device
) -> tuple[ScoreCalibration, dict[str, float]]:
    """Return the scorer's calibration, and the metrics that it gives on the (H, W, 4) `pairs`."""
    metadata = checkpoint.metadata.model_copy(update={"decisions": {scorer: _IDENTITY}})
    matcher = Matcher(
        scorer=scorer, weights=replace(checkpoint, metadata=metadata), device=str(device)
    )
    results = evaluate_matcher(matcher, pairs)
    raw, unrelated_raw = (
        logit(score.astype(float).clip(1e-6, 1 - 1e-6))
        for score in (results.score, results.unrelated_score)
    )
    is_fitted = raw > (MIN_FITTED_DENSE_SCORE if scorer == "dense" else -np.inf)
    slope, intercept = _fit_logistic(raw[is_fitted], results.correct[is_fitted])
    results = replace(
        results,
        score=expit(slope * raw + intercept),
        unrelated_score=expit(slope * unrelated_raw + intercept),
    )
    network = optimize_network(checkpoint.network, device)
    score_patches = partial(
        _score_patch_pairs, network, checkpoint.patch_size, scorer, pairs, device
    )
    raw_threshold, lowest = _fit_raw_threshold(*score_patches()), 0.5
    if scorer != "dense":
        if isinstance(network, CodeNetwork):
            network.tolerance_px = 0  # the matcher scores one alignment, not the best of several
        positives, _ = score_patches()
        lowest_raw = np.quantile(positives, MAX_FALSE_NEGATIVE_RATE)
        lowest = max(expit(slope * lowest_raw + intercept), lowest)
    threshold = _select_threshold(results, lowest)
    calibration = ScoreCalibration(
        slope=slope, intercept=intercept, threshold=threshold, raw_threshold=raw_threshold
    )
    return calibration, results.summarize(threshold)


def _fit_logistic(raw: np.ndarray, correct: np.ndarray) -> tuple[float, float]:
    """Return slope and intercept. Few or one-sided labels leave the slope near 1.

    A slope near 0 would give every point, ambiguous ones too, the same high probability.
    """
    signs, center = np.where(correct, 1, -1), raw.sum() / max(len(raw), 1)
    prior = np.array([1.0, 0.0])

    def compute_loss(parameters: np.ndarray) -> float:
        logits = parameters[0] * (raw - center) + parameters[1]
        return float(np.logaddexp(0, -signs * logits).sum() + ((parameters - prior) ** 2).sum() / 2)

    slope, central_logit = minimize(compute_loss, prior).x
    slope = max(float(slope), 0.01)
    return slope, float(central_logit - slope * center)


def _select_threshold(results: MatchResults, lowest: float) -> float:
    """Return the lowest threshold that meets the targets, or the highest that keeps MIN_RECALL."""
    scores = np.append(results.score[results.score >= lowest], lowest)
    selected, max_correct = lowest, results.summarize(lowest)["right"]
    for threshold in np.quantile(scores, np.linspace(0, 1, 100)).tolist():
        metrics = results.summarize(threshold)
        if metrics["right"] < MIN_RECALL * max_correct:
            break
        selected = threshold
        if (
            metrics["precision"] >= TARGET_PRECISION
            and metrics["false_on_unrelated"] <= MAX_FALSE_MATCHES
            and metrics["false_under_cover"] <= MAX_OCCLUDED_FRACTION * metrics["matches"]
        ):
            break
    return round(selected, 4)


def _score_patch_pairs(
    network: nn.Module,
    patch_size: int,
    scorer: ScorerName,
    pairs: list[Image],
    device: torch.device,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the raw scores of positive and of negative patch pairs."""
    metric = verification.get_patch_metric(network, scorer)
    batches = verification.generate_patch_pairs(pairs, patch_size, keypoint_limit=100)
    return verification.apply_metric(batches, metric, device)


def _fit_raw_threshold(positives: np.ndarray, negatives: np.ndarray) -> float:
    lowest = float(np.quantile(negatives, 1 - MAX_FALSE_POSITIVE_RATE))
    return max(verification.find_most_accurate_threshold(positives, negatives), lowest)
