"""Assertions on matches against ground truth."""

import numpy as np


def compute_errors(matches, expected_thermal_xy):
    """Pixels; infinite where the truth is NaN, so that a match on an occluded point is wrong."""
    errors = np.linalg.norm(matches.thermal_xy - expected_thermal_xy, axis=1)
    return np.nan_to_num(errors, nan=np.inf)


def assert_matches_accurate(matches, expected_thermal_xy, min_count, fraction=0.9, tolerance=3):
    assert len(matches) >= min_count
    assert np.mean(compute_errors(matches, expected_thermal_xy) <= tolerance) >= fraction
