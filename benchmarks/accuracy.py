"""Accuracy and time of matching and registration on a directory of aligned pairs.

    python benchmarks/accuracy.py DIRECTORY dense edge-correlation xfeat
    python benchmarks/accuracy.py DIRECTORY register homography

Each thermal image is misaligned by up to 20 px (smooth drift and parallax, and a depth step
around three objects) and occluded in one region by another scene. Each visible image is also
paired with that other scene. Prints one JSON line for each method, which runs in its own process.
"""

import argparse
import json
import multiprocessing
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import cv2
import numpy as np
from peers import MATCHERS, REGISTRATIONS

from crossband.cli.commands.train import DatasetSettings, open_samples

LONG_SIDE_PX = 640  # larger pairs are reduced to it
COVERAGE_CELL_PX = 16
UNSCORED_MARGIN_PX = 20  # around the border and the occlusion, a pixel may have no correspondence
OCCLUDED_XY = 1e6


@dataclass(frozen=True)
class MisalignedPair:
    visible: np.ndarray
    thermal: np.ndarray
    unrelated: np.ndarray  # the thermal image of another scene
    source_xy: np.ndarray  # (H, W, 2): the visible point that each thermal pixel shows
    foreground: np.ndarray  # (H, W) uint8

    def compute_error(self, visible_xy, thermal_xy):
        """Return (h, w) distances in visible pixels, for (h, w, 2) claimed correspondences."""
        shown_xy = cv2.remap(
            self.source_xy,
            np.float32(thermal_xy),
            None,
            cv2.INTER_LINEAR,
            None,
            cv2.BORDER_REPLICATE,
        )
        return np.hypot(*np.moveaxis(shown_xy - visible_xy, 2, 0))


def load_pairs(directory, limit):
    """Return up to `limit` evenly spaced (H, W, 4) pairs: B, G, R and thermal."""
    with open_samples(DatasetSettings(data=[directory])) as samples:
        indices = np.linspace(0, len(samples) - 1, min(limit, len(samples)), dtype=int)
        pairs = [samples[index].load() for index in indices]
    scales = [min(LONG_SIDE_PX / max(pair.shape), 1) for pair in pairs]
    return [
        cv2.resize(p, None, None, s, s, cv2.INTER_AREA) for p, s in zip(pairs, scales, strict=True)
    ]


def misalign_pair(pair, other_pair, rng):
    size = pair.shape[1::-1]

    def sample_smooth_field(amplitude, shape, interpolation):
        knots = np.float32(rng.uniform(-amplitude, amplitude, (*shape, 2)))
        return cv2.resize(knots, size, interpolation=interpolation).clip(-amplitude, amplitude)

    def sample_ellipses(count, relative_radius):
        mask = np.zeros(size[::-1], np.uint8)
        for _ in range(count):
            center, axes = rng.uniform([[0.2], [0.8]], [[0.8], [1.2]], (2, 2)) * size
            cv2.ellipse(
                mask, center.astype(int), (relative_radius * axes).astype(int), 0, 0, 360, 1, -1
            )
        return mask

    source_xy = np.indices(size, np.float32).T.copy()
    source_xy += sample_smooth_field(6, (2, 2), cv2.INTER_LINEAR)  # drift
    source_xy += sample_smooth_field(4, (4, 5), cv2.INTER_CUBIC)  # parallax
    foreground = sample_ellipses(3, 0.14)
    source_xy[foreground > 0, 0] += rng.uniform(7, 10) * rng.choice([-1, 1])
    opacity = cv2.GaussianBlur(np.float32(sample_ellipses(1, 0.22)), None, 6).clip(0, 1)
    unrelated = cv2.resize(other_pair[..., 3], size)[:, ::-1].copy()
    warped = cv2.remap(pair[..., 3], source_xy, None, cv2.INTER_CUBIC, None, cv2.BORDER_REFLECT)
    thermal = cv2.blendLinear(unrelated, warped, opacity, 1 - opacity)
    source_xy[opacity > 0.99] = OCCLUDED_XY
    return MisalignedPair(pair[..., :3].copy(), thermal, unrelated, source_xy, foreground)


def find_distinct_rows(xy, cell_px):
    """Return the index of one point in each occupied cell."""
    return np.unique(np.reshape(xy, (-1, 2)) // cell_px, axis=0, return_index=True)[1]


def score_matches(match_images, pairs, tolerance_px):
    """Counts are means for one pair. Matches within one 2 px cell count once."""
    errors, cell_count, unrelated_count = [], 0, 0
    for pair in pairs:
        visible_xy, thermal_xy = match_images(pair.visible, pair.thermal)
        if len(rows := find_distinct_rows(visible_xy, 2)):
            [error] = pair.compute_error(visible_xy[None, rows], thermal_xy[None, rows])
            correct_xy = visible_xy[rows][error <= tolerance_px]
            cell_count += len(find_distinct_rows(correct_xy, COVERAGE_CELL_PX))
            errors.extend(error)
        unrelated_count += len(find_distinct_rows(match_images(pair.visible, pair.unrelated)[0], 2))
    errors = np.array(errors)
    return {
        "matches": len(errors) / len(pairs),
        "correct_cells": cell_count / len(pairs),
        "correct": compute_rate(errors <= tolerance_px),
        "median_px": np.median(errors) if len(errors) else np.inf,
        "false_on_unrelated": unrelated_count / len(pairs),
        "false_in_occlusion": np.count_nonzero(errors > OCCLUDED_XY / 2) / len(pairs),
    }


def score_registration(register_images, pairs, tolerance_px):
    """All values are fractions of pixels. A confidence of 0.5 or more counts as confident."""
    outcomes, square = defaultdict(list), np.ones([2 * UNSCORED_MARGIN_PX + 1] * 2)
    for pair in pairs:
        thermal_xy, confidence = register_images(pair.visible, pair.thermal)
        pixels = np.indices(confidence.shape[::-1]).T
        is_correct = pair.compute_error(pixels, thermal_xy) <= tolerance_px
        is_confident, occlusion = confidence >= 0.5, np.uint8(pair.source_xy[..., 0] == OCCLUDED_XY)
        is_scored = cv2.dilate(occlusion, square, borderValue=1) == 0
        is_at_edge = cv2.dilate(pair.foreground, square) != cv2.erode(pair.foreground, square)
        _, unrelated_confidence = register_images(pair.visible, pair.unrelated)
        outcomes["correct"].append(is_correct[is_scored])
        outcomes["correct_at_depth_edges"].append(is_correct[is_scored & is_at_edge])
        outcomes["confident"].append(is_confident[is_scored])
        outcomes["correct_if_confident"].append(is_correct[is_scored & is_confident])
        outcomes["confident_in_occlusion"].append(is_confident[cv2.erode(occlusion, square) == 1])
        outcomes["confident_on_unrelated"].append(unrelated_confidence.ravel() >= 0.5)
    return {name: compute_rate(np.concatenate(values)) for name, values in outcomes.items()}


def compute_rate(outcomes):
    return outcomes.mean() if outcomes.size else 0.0


def benchmark_method(name, arguments):
    aligned, rng = (
        load_pairs(arguments.directory, arguments.limit),
        np.random.default_rng(arguments.seed),
    )
    middle = len(aligned) // 2
    others = aligned[middle:] + aligned[:middle]
    pairs = [misalign_pair(*both, rng) for both in zip(aligned, others, strict=True)]
    options = {"weights": arguments.weights} if arguments.weights else {}
    method = (MATCHERS | REGISTRATIONS)[name](**options)
    score_method = score_matches if name in MATCHERS else score_registration
    metrics, seconds = score_method(method, pairs, arguments.tolerance), []
    for pair in pairs:
        start = perf_counter()
        method(pair.visible, pair.thermal)
        seconds.append(perf_counter() - start)
    metrics["ms"] = 1000 * np.median(seconds)
    return {"method": name} | {key: round(float(value), 3) for key, value in metrics.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, help="with visible/ and thermal/ or nir/")
    parser.add_argument("methods", nargs="+", choices=[*MATCHERS, *REGISTRATIONS])
    parser.add_argument("--limit", type=int, default=40, help="the maximum pair count")
    parser.add_argument("--tolerance", type=float, default=3.0, help="of a correct match, in px")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weights", type=Path, help="a checkpoint for a scorer or `register`")
    arguments = parser.parse_args()
    for name in arguments.methods:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(json.dumps(pool.apply(benchmark_method, (name, arguments))), flush=True)


if __name__ == "__main__":
    main()
