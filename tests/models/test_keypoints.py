import cv2
import numpy as np

from crossband.models.keypoints import SPACING
from crossband.models.matching.keypoints import detect_grid_keypoints


def test_blobs_are_detected_and_a_cell_has_at_most_one_keypoint():
    centers = np.array([(x, y) for x in range(41, 600, 70) for y in range(37, 440, 70)])
    image = np.zeros((480, 640), np.float32)
    image[centers[:, 1], centers[:, 0]] = np.resize([1, -1], len(centers))
    xy = detect_grid_keypoints(cv2.GaussianBlur(image, (0, 0), 2.8))
    assert np.linalg.norm(centers[:, None] - xy, axis=2).min(axis=1).max() < 1
    xy = detect_grid_keypoints(np.random.default_rng(0).integers(0, 256, (480, 640), np.uint8))
    assert len(np.unique(xy // SPACING, axis=0)) == len(xy) > 1000


def test_an_outline_has_keypoints_and_a_constant_image_has_none():
    xy = detect_grid_keypoints(cv2.circle(np.zeros((480, 640), np.uint8), (320, 240), 150, 200, -1))
    assert len(xy) > 40 and np.abs(np.linalg.norm(xy - (320, 240), axis=1) - 150).max() < 16
    for level in (0, 0.1, 90, 65535):
        assert not len(detect_grid_keypoints(np.full((250, 330), level, np.float32)))
