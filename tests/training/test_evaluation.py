"""`crossband evaluate` and its metrics."""

import json

import cv2
import numpy as np
import torch
from processes import run_crossband

from crossband.training.evaluation import verification

CPU = torch.device("cpu")


def test_verification_metrics():
    positives, negatives = np.arange(101.0), np.arange(-90.0, 10)
    assert verification.compute_fpr95(positives, negatives) == 5
    metrics = verification.compute_classification_metrics(positives[:100], negatives, 5)
    assert metrics == {"precision": 0.95, "recall": 0.95, "f": 0.95, "accuracy": 0.95}


def test_sift_baseline_separates_identical_from_different_patches(samples):
    identical = [np.dstack([samples[0].load()[..., 1]] * 4)]
    batches = verification.generate_patch_pairs(identical, 64)
    positives, negatives = verification.apply_metric(
        batches, verification.compute_sift_similarity, CPU
    )
    assert np.median(positives) > -20 and np.median(negatives) < -200


def test_evaluate_writes_the_cae_papers_tables_and_figure(recording, tmp_path):
    options = "--pairs", 2, "--keypoints", 20, "--picture", tmp_path / "p.png"
    tables = json.loads(run_crossband("evaluate", "cae", recording, *options, "--json").stdout)
    ssim = {(row["approach"], row["pairs"]): row["ssim"] for row in tables["Distances"]}
    assert {approach for approach, _ in ssim} == {"1", "2", "3a", "3b", "4a", "4b"}
    assert ssim["4b", "similar"] > ssim["4b", "dissimilar"] + 0.1
    assert len(tables["By SSIM threshold"]) == 18
    assert cv2.imread(tmp_path / "p.png").shape[0] == 600


def test_evaluate_measures_the_matcher(recording):
    tables = json.loads(
        run_crossband("evaluate", "dense", recording, "--pairs", 2, "--json").stdout
    )
    dense, sift = tables["Patch verification"]
    assert dense["fpr95_percent"] < sift["fpr95_percent"]
    assert tables["Matching"][0]["precision"] > 0.85 and tables["Reliability"]
