"""Rigs with known calibrations: seeded random ones made from aligned pairs, and a metric one."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from crossband.geometry import Calibration, Extrinsics, Lens, apply_homography, make_point_grid
from crossband.geometry.homography import make_resize_matrix, make_translation_matrix
from crossband.simulation.rig import SimulatedRig

# Visible and thermal sensors. Visible frames above VGA are enlarged, so they hold no more detail.
SENSORS = [
    ((640, 480), (640, 480)),
    ((1920, 1440), (640, 480)),
    ((1280, 960), (320, 240)),
    ((3840, 2880), (160, 120)),
]
MAX_ZOOM, MAX_ROLL = 4, 45  # with the quarter turns, any roll
MAX_KEYSTONE = 0.3  # the change of the homogeneous scale from the center to an edge
VARIANTS = "roll", "keystone", "half-width", "aspect"
MIN_OVERLAP_SIDE = 120  # thermal pixels across what both cameras see


@dataclass(frozen=True)
class Case:
    visible: np.ndarray
    thermal: np.ndarray
    truth: Calibration
    label: str


def list_aligned_pairs(directory: Path) -> list[tuple[Path, Path]]:
    visible, thermal = (
        sorted((directory / modality).iterdir()) for modality in ("visible", "thermal")
    )
    return list(zip(visible, thermal, strict=True))


def make_random_case(
    visible_path: Path, thermal_path: Path, seed: int, enlarge: bool = False, variant: str = "roll"
) -> Case:
    """One camera keeps the whole image; the other is a zoomed, turned window into it.

    A thermal window is not sampled more finely than its source unless `enlarge`: that would
    multiply the source pair's own misalignment, and the truth would no longer hold to a pixel.
    `variant` adds a keystone, halves one camera's width, or scales it by 0.5 to 1 with little roll.
    """
    rng = np.random.default_rng(seed)
    sources = [cv2.imread(str(visible_path)), cv2.imread(str(thermal_path), cv2.IMREAD_GRAYSCALE)]
    source_size = sources[0].shape[1::-1]
    sizes = list(SENSORS[rng.integers(len(SENSORS))])
    zoom, roll = MAX_ZOOM ** rng.random(), rng.uniform(-MAX_ROLL, MAX_ROLL)
    narrow = int(rng.random() < 0.5 or sizes[1][0] / zoom < MIN_OVERLAP_SIDE)
    turns, mirrored = int(rng.integers(4)), bool(rng.integers(2))

    if narrow == 1 and not enlarge:
        sizes[1] = min(sizes[1], (round(source_size[0] / zoom), round(source_size[1] / zoom)))

    keystone = np.eye(3)
    if variant == "keystone":
        axis, center = rng.integers(2), np.subtract(source_size, 1) / 2
        keystone[2, axis] = rng.choice([-1, 1]) * rng.uniform(0.5, 1) * MAX_KEYSTONE / center[axis]
        keystone = make_translation_matrix(*center) @ keystone @ make_translation_matrix(*-center)
    elif variant != "roll":
        index, factor = rng.integers(2), 0.5 if variant == "half-width" else rng.uniform(0.5, 1)
        scales = (1, factor) if index == 1 and turns % 2 else (factor, 1)  # before the mounting
        sizes[index] = tuple(
            round(n * scale) for n, scale in zip(sizes[index], scales, strict=True)
        )
        roll = roll if variant == "half-width" else roll / 3
    window = keystone @ _sample_window(rng, source_size, zoom, roll)
    from_source = [make_resize_matrix(source_size, size) for size in sizes]
    from_source[narrow] = from_source[narrow] @ window
    mounting, sizes[1] = _make_mounting(sizes[1], turns, mirrored)
    from_source[1] = mounting @ from_source[1]
    images = [_resample_image(*camera) for camera in zip(sources, from_source, sizes, strict=True)]
    truth = Calibration(from_source[1] @ np.linalg.inv(from_source[0]), *sizes)
    label = (
        f"{visible_path.stem} thermal {max(sizes[1])}, {('visible', 'thermal')[narrow]} zoomed "
        f"{zoom:.1f}x, roll {roll:.0f}, turned {90 * turns}{', mirrored' * mirrored}"
    )
    return Case(*images, truth, label)


def _sample_window(rng: np.random.Generator, size: tuple, zoom: float, roll: float) -> np.ndarray:
    """Anywhere that it fits; a window too large for that is near the middle, with black corners."""
    center = np.subtract(size, 1) / 2
    matrix = np.vstack([cv2.getRotationMatrix2D(center, roll, zoom), (0, 0, 1)])
    half_extent = np.abs(
        apply_homography(np.linalg.inv(matrix), make_point_grid(size, 2)) - center
    ).max(axis=0)
    offset = rng.uniform(-1, 1, 2) * np.maximum(center - half_extent, 0.1 * center)
    return matrix @ np.array([[1, 0, -offset[0]], [0, 1, -offset[1]], [0, 0, 1]])


def _make_mounting(size: tuple, turns: int, mirrored: bool) -> tuple[np.ndarray, tuple]:
    matrix = np.array([[-1, 0, size[0] - 1], [0, 1, 0], [0, 0, 1]]) if mirrored else np.eye(3)
    for _ in range(turns):
        matrix, size = np.array([[0, -1, size[1] - 1], [1, 0, 0], [0, 0, 1]]) @ matrix, size[::-1]
    return matrix, size


def _resample_image(source: np.ndarray, matrix: np.ndarray, size: tuple) -> np.ndarray:
    """Sampled finely and then averaged, as a coarse sensor does."""
    oversampling = int(np.ceil(0.99 / np.linalg.svd(matrix[:2, :2])[1][1]))
    fine = size[0] * oversampling, size[1] * oversampling
    image = cv2.warpPerspective(
        source, make_resize_matrix(size, fine) @ matrix, fine, flags=cv2.INTER_CUBIC
    )
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def make_metric_calibration(
    rig: SimulatedRig, focal: float = 500, baseline: float = 0.1
) -> Calibration:
    """Returns the stereo geometry of a simulated rig whose two cameras are alike and aligned.

    The simulation aligns the cameras at the houses, so its sky has a displacement; here that is
    an offset of the thermal principal point.
    """
    sky_xy = make_point_grid((rig.visible_size[0], 8), 16)
    sky_displacement = np.nanmax((rig.compute_true_thermal_xy(sky_xy, 0) - sky_xy)[:, 0])
    x, y = np.subtract(rig.visible_size, 1) / 2
    lenses = [Lens("radtan", (focal, focal), (x + dx, y), (0,) * 4) for dx in (0, sky_displacement)]
    extrinsics = Extrinsics(np.eye(3), (-baseline, 0, 0))
    return Calibration.from_stereo(lenses, extrinsics, (rig.visible_size, rig.thermal_size))


def measure_range_errors(
    rig: SimulatedRig, calibration: Calibration, matcher, numbers
) -> np.ndarray:
    """Returns relative depth errors where the disparity exceeds 10 px."""
    truth, errors = make_metric_calibration(rig), []
    for number in numbers:
        matches = matcher.with_calibration(calibration).match(
            rig.render_visible(number), rig.render_thermal(number)
        )
        true_xy = rig.compute_true_thermal_xy(matches.visible_xy, number)
        disparity = (truth.to_thermal(matches.visible_xy) - true_xy)[:, 0]
        depth = calibration.triangulate(matches.visible_xy, matches.thermal_xy)[:, 2]
        focal_baseline = truth.mapping.visible.focal[0] * truth.extrinsics.baseline
        errors.append(np.abs(depth * disparity / focal_baseline - 1)[disparity > 10])
    return np.nan_to_num(np.concatenate(errors), nan=1)
