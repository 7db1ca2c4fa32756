"""Matches kept under difficult thermal input and calibration error: robustness.py ALIGNED_PAIRS.

The pairs' own alignment is the truth. Right means within 3 px of it, in the pairs' pixels.
"""

import sys

import cv2
import numpy as np

from crossband import Calibration, Matcher
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.geometry import apply_homography
from crossband.geometry.homography import make_resize_matrix

PALETTES = ("INFERNO", "HOT", "JET", "RAINBOW", "TURBO", "HSV")


def to_raw_counts(gray):
    return 7000 + 2 * gray.astype(np.uint16)


def add_dead_pixels(image):
    rng, image = np.random.default_rng(0), image.copy()
    image.flat[rng.choice(image.size, 300)] = rng.choice([0, np.iinfo(image.dtype).max], 300)
    return image


def add_hot_object(gray):
    return cv2.circle(to_raw_counts(gray), (gray.shape[1] // 3, gray.shape[0] // 2), 25, 30000, -1)


def reduce_range_by_hot_object(gray, factor):
    return cv2.circle(gray // factor, (gray.shape[1] // 3, gray.shape[0] // 2), 25, 255, -1)


def make_appearance_case(change):
    return lambda gray: (change(gray), None, np.eye(3))


def downsample_sensor(gray):
    size, small = gray.shape[::-1], (160, 120)
    calibration = Calibration(make_resize_matrix(size, small), size, small)
    return (
        cv2.resize(gray, small, interpolation=cv2.INTER_AREA),
        calibration,
        calibration.homography,
    )


def make_similarity_case(degrees, scale):
    def apply_similarity(gray):
        size = gray.shape[::-1]
        matrix = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), degrees, scale)
        return cv2.warpAffine(gray, matrix, size), None, np.vstack([matrix, [0, 0, 1]])

    return apply_similarity


CASES = {
    "clean": make_appearance_case(lambda gray: gray),
    "16-bit": make_appearance_case(to_raw_counts),
    "dead pixels, 8-bit": make_appearance_case(add_dead_pixels),
    "dead pixels, 16-bit": make_appearance_case(lambda gray: add_dead_pixels(to_raw_counts(gray))),
    "hot object, 1/4 of 8": make_appearance_case(lambda gray: reduce_range_by_hot_object(gray, 4)),
    "hot object, 1/8 of 8": make_appearance_case(lambda gray: reduce_range_by_hot_object(gray, 8)),
    "hot object, 16-bit": make_appearance_case(add_hot_object),
    "black-hot": make_appearance_case(lambda gray: 255 - gray),
    **{
        name.lower(): make_appearance_case(
            lambda g, name=name: cv2.applyColorMap(g, getattr(cv2, f"COLORMAP_{name}"))
        )
        for name in PALETTES
    },
    "160x120": downsample_sensor,
    "rotated 5 degrees": make_similarity_case(5, 1),
    "scaled 1.1": make_similarity_case(0, 1.1),
    "scaled 0.9": make_similarity_case(0, 0.9),
}


def measure_case(matcher, pairs, case):
    """Errors of all matches, and how many clean matches the case leaves within the search."""
    errors, in_range_count = [], 0
    for visible, thermal, clean in pairs:
        image, calibration, truth = case(thermal)
        found = matcher.with_calibration(calibration).match(visible, image)
        source_xy = apply_homography(np.linalg.inv(truth), found.thermal_xy)
        errors.append(np.linalg.norm(source_xy - found.visible_xy, axis=1))
        displacement = 0 * clean if calibration else apply_homography(truth, clean) - clean
        in_range_count += (np.abs(displacement).max(axis=1) <= matcher.search_radius).sum()
    return np.concatenate(errors), in_range_count


if __name__ == "__main__":
    matcher, pairs = Matcher(), []
    for pair in open_recording(sys.argv[1]):
        thermal = np.atleast_3d(pair.thermal.image)[..., 0].copy()
        clean = matcher.match(pair.visible.image, thermal).visible_xy
        pairs.append((pair.visible.image, thermal, clean))
    for name, case in CASES.items():
        error, in_range_count = measure_case(matcher, pairs, case)
        print(
            f"{name:20} {len(error) / len(pairs):4.0f} matches, "
            f"{len(error) / in_range_count:4.0%} of "
            f"clean; {np.mean(error <= 3):4.0%} right, median {np.median(error):.2f} px"
        )
