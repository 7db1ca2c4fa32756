"""Refinement along the epipolar line, from matches with a known error."""

import cv2
import numpy as np
import pytest
import torch

from crossband.models.executor import SERIAL
from crossband.models.matching.disparity import refine_disparities

WIDTH, HEIGHT, POINT_COUNT = 192, 128, 200
DISPARITY, INITIAL_ERROR = 5.3, 0.8


def render_blobs(seed):
    noise = np.random.default_rng(seed).standard_normal((HEIGHT, WIDTH), np.float32)
    return cv2.GaussianBlur(np.sign(cv2.GaussianBlur(noise, (0, 0), 2.5)), (0, 0), 1)


def refine_errors(visible, thermal, tangent, is_match=True):
    """The errors (N, 2) along and across the line, after refinement."""
    translation = np.column_stack([np.eye(2), DISPARITY * tangent])
    thermal = cv2.warpAffine(thermal, translation, (WIDTH, HEIGHT), flags=cv2.INTER_CUBIC)
    xy = np.random.default_rng(0).uniform(25, (WIDTH - 25, HEIGHT - 25), (POINT_COUNT, 2))
    normal = np.array([-tangent[1], tangent[0]])
    refined = refine_disparities(
        [torch.from_numpy(image)[None, None] for image in (visible, thermal)],
        [torch.tensor(xy + d * tangent)[None].float() for d in (0, DISPARITY + INITIAL_ERROR)],
        torch.full((1, POINT_COUNT), 0.7),
        torch.full((1, POINT_COUNT), is_match),
        torch.tensor(normal).float().expand(1, HEIGHT // 16, WIDTH // 16, 2),
        torch.zeros(1, HEIGHT // 16, WIDTH // 16, 2),
        SERIAL,
    )
    return (refined[0].numpy() - xy - DISPARITY * tangent) @ np.column_stack([tangent, normal])


@pytest.mark.parametrize("degrees", [0, 35, 90, 200])
@pytest.mark.parametrize(("gain", "level"), [(1, 0), (-40, 30_000), (1e-3, 0)])
def test_matches_converge_at_any_angle_gain_and_polarity(degrees, gain, level):
    tangent = np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
    along, across = refine_errors(render_blobs(0), gain * render_blobs(0) + level, tangent).T
    assert np.median(np.abs(along)) < 0.15 and np.abs(across).max() < 1e-3


@pytest.mark.parametrize(
    ("thermal", "tolerance"),
    [(render_blobs(1), 0.1), (np.zeros((HEIGHT, WIDTH), np.float32), 1e-3)],
    ids=["unrelated", "blank"],
)
def test_patches_that_disagree_keep_the_network_estimate(thermal, tolerance):
    along, _ = refine_errors(render_blobs(0), thermal, np.array([1.0, 0])).T
    assert np.median(np.abs(along - INITIAL_ERROR)) < tolerance


def test_points_that_are_not_matches_stay():
    along, _ = refine_errors(render_blobs(0), render_blobs(0), np.array([1.0, 0]), False).T
    assert along == pytest.approx(INITIAL_ERROR, abs=1e-3)
