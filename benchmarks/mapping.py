"""Accuracy and time of `Mapper`, beside the homography alone, on the simulated rig."""

import time
from collections import defaultdict

import numpy as np

from crossband import Calibration, Mapper, Matcher, Matches
from crossband.geometry import is_inside
from crossband.geometry.homography import fit_homography
from crossband.simulation.rig import SimulatedRig

SEEDS, FRAME_INDICES, POINT_COUNT = range(10, 15), range(0, 600, 100), 2000


def compute_iou(first, second):
    sides = np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])
    intersection = sides.clip(0).prod(axis=1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second)]
    return intersection / (sum(areas) - intersection)


def measure_frame(rig, matches, index):
    """Yield each method's name, its errors at random points, and the IoU of its boxes."""
    xy = np.random.default_rng(index).uniform(0, rig.visible_size, (POINT_COUNT, 2))
    expected_xy = rig.compute_true_thermal_xy(xy, index)
    in_view = is_inside(expected_xy, rig.thermal_size)
    xy, expected_xy = xy[in_view], expected_xy[in_view]
    boxes, expected_boxes = rig.compute_true_boxes(index)
    oracle = Calibration(fit_homography(xy, expected_xy), rig.visible_size, rig.thermal_size)
    for name, mapper in {
        "calibration": Mapper(Matches.create_empty(), rig.get_calibration()),
        "homography fitted to the truth": Mapper(Matches.create_empty(), oracle),
        "Mapper": Mapper(matches, rig.get_calibration()),
        "Mapper with no calibration": Mapper(matches),
    }.items():
        errors = np.linalg.norm(mapper.to_thermal(xy) - expected_xy, axis=1)
        yield name, errors, compute_iou(mapper.boxes_to_thermal(boxes), expected_boxes)


def main():
    for parallax in (1, 2):
        errors, ious = defaultdict(list), defaultdict(list)
        for seed in SEEDS:
            rig = SimulatedRig(seed, parallax=parallax)
            matcher = Matcher(rig.get_calibration())
            for index in FRAME_INDICES:
                matches = matcher.match(rig.render_visible(index), rig.render_thermal(index))
                for name, frame_errors, frame_ious in measure_frame(rig, matches, index):
                    errors[name].extend(frame_errors)
                    ious[name].extend(frame_ious)
        print(f"parallax x{parallax}: median px, 90th percentile px, within 2 px, boxes' mean IoU")
        for name, values in errors.items():
            median, p90 = np.percentile(values, (50, 90))
            within = np.mean(np.less(values, 2))
            print(f"  {name:31}{median:6.2f}{p90:6.2f}{within:6.0%}{np.mean(ious[name]):7.3f}")
    for count in (1, 1000, 100_000):
        xy, seconds = np.random.default_rng(0).uniform(0, 480, (count, 2)), []
        for _ in range(3):
            start = time.perf_counter()
            Mapper(matches, matcher.calibration).to_thermal(xy)
            seconds.append(time.perf_counter() - start)
        print(f"{count} points through {len(matches)} matches: {min(seconds) * 1000:.2f} ms")


if __name__ == "__main__":
    main()
