"""Wrong matches on scenes that invite them: ambiguity.py ALIGNED_PAIRS.

Each case translates a real pair's thermal image by a known displacement. A match is wrong if it
is more than WRONG_PX from that, which allows for the error of the pairs' own alignment.
"""

import argparse
from itertools import product

import cv2
import numpy as np

from crossband import Calibration, Matcher
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.images import to_grayscale
from crossband.models.checkpoint import get_default_weights_path, load_checkpoint
from crossband.training.data.realignment import realign_array

WRONG_PX = 6
MAX_PAIR_COUNT = 20
PERIODS = (7, 10, 14, 19, 24, 32, 40, 53, 72, 96, 128)


def translate_image(image, displacement):
    matrix = np.column_stack([np.eye(2), displacement])
    return cv2.warpAffine(image, matrix, image.shape[1::-1], borderMode=cv2.BORDER_REFLECT)


def draw_lattice(visible, thermal, period, kind):
    """Replace the central 70% of both images with windows, a checkerboard or tiles of the scene."""
    height, width = thermal.shape
    y, x = np.mgrid[:height, :width]
    is_inside = (np.abs(x / width - 0.5) < 0.42) & (np.abs(y / height - 0.5) < 0.417)
    columns, rows = x % period / period, y % period / period
    mask = (columns < 0.6) & (rows < 0.6) if kind == "windows" else (columns < 0.5) ^ (rows < 0.5)
    results = []
    for image, levels, sigma in (
        (to_grayscale(visible), (50, 180), 0.7),
        (thermal, (160, 90), 1.1),
    ):
        pattern = np.where(mask, *levels).astype(np.uint8)
        if kind == "tiles":
            pattern = image[height // 2 + y % period, width // 2 + x % period]
        results.append(np.where(is_inside, cv2.GaussianBlur(pattern, (0, 0), sigma), image))
    return results


def draw_text(image, level=255, font=cv2.FONT_HERSHEY_SIMPLEX):
    image = image.copy()
    cv2.putText(image, "2025-10-06 10:36:17 CAM1", (20, 40), font, 0.9, level, 2, cv2.LINE_AA)
    cv2.putText(image, "MAX 36.5C MIN 12.1C", (200, 450), font, 0.7, level, 2, cv2.LINE_AA)
    return cv2.drawMarker(image, (320, 240), level, cv2.MARKER_CROSS, 60, 2)


def draw_reticle(image):
    image = cv2.drawMarker(image.copy(), (320, 240), 255, cv2.MARKER_CROSS, 160, 2)
    return cv2.rectangle(image, (280, 210), (360, 270), 255, 2)


def draw_outlined_text(image):
    strokes = draw_text(np.zeros_like(image))
    return np.where(cv2.dilate(strokes, np.ones((5, 5))) > 100, strokes, image)


OVERLAY_STYLES = {
    "white": draw_text,
    "black": lambda image: draw_text(image, 0),
    "reticle": draw_reticle,
    "outlined": draw_outlined_text,
    "translucent": lambda image: cv2.addWeighted(image, 0.5, draw_text(image), 0.5, 0),
    "blurred": lambda image: cv2.GaussianBlur(draw_text(image), (0, 0), 1.2),
    "compressed": lambda image: cv2.imdecode(cv2.imencode(".jpg", draw_text(image))[1], 0),
}


def generate_cases(pairs, seed):
    """Yields a group's name, both images, the true displacement, and whether to use an epipole."""
    rng = np.random.default_rng(seed)
    for period, kind, max_offset in product(PERIODS, ("windows", "checks", "tiles"), (20, 60, 100)):
        visible, thermal = draw_lattice(*pairs[rng.integers(len(pairs))], period, kind)
        displacement = rng.uniform(-max_offset, max_offset, 2)
        thermal = translate_image(thermal, displacement)
        yield f"period {period}", visible, thermal, displacement, False
        yield "any period, with an epipole", visible, thermal, displacement, True
    for visible, thermal in pairs * 3:
        angle = rng.uniform(0, 2 * np.pi)
        direction = np.array([np.cos(angle), np.sin(angle)])
        displacement = rng.uniform(32, 60) * direction / np.abs(direction).max()
        yield (
            "displaced 32 to 60 px",
            visible,
            translate_image(thermal, displacement),
            displacement,
            False,
        )
    for (name, draw), (visible, thermal) in product(
        ({"no": np.copy} | OVERLAY_STYLES).items(), pairs[::3]
    ):
        thermal = draw(translate_image(thermal, (12, -5)))
        yield f"{name} overlay", draw(visible), thermal, (12, -5), False
        dark = rng.integers(4, 9, visible.shape, np.uint8)
        yield "any overlay, in darkness", draw(dark), thermal, (12, -5), False


def read_pairs(directory, is_realigned):
    recording, pairs = open_recording(directory), []
    network = load_checkpoint(get_default_weights_path("dense")).network
    for index in range(0, len(recording), -(-len(recording) // MAX_PAIR_COUNT)):
        pair = recording[index]
        visible, thermal = to_grayscale(pair.visible.image), to_grayscale(pair.thermal.image)
        if is_realigned:
            thermal = realign_array(np.dstack([visible] * 3 + [thermal]), network)[..., 3].copy()
        pairs.append((visible, thermal))
    return pairs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--weights")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--realign",
        action="store_true",
        help="apply the model-labelled correction first, for sets that are over 6 px apart",
    )
    options = parser.parse_args()
    matcher = Matcher(weights=options.weights)
    cases = generate_cases(read_pairs(options.directory, options.realign), options.seed)
    groups = {}
    for name, visible, thermal, displacement, has_epipole in cases:
        size, epipole = thermal.shape[::-1], (*displacement, 0) if has_epipole else None
        calibration = Calibration(np.eye(3), size, size, epipole=epipole)
        matches = matcher.with_calibration(calibration).match(visible, thermal)
        errors = np.linalg.norm(matches.thermal_xy - matches.visible_xy - displacement, axis=1)
        groups.setdefault(name, []).append((np.sum(errors <= WRONG_PX), np.sum(errors > WRONG_PX)))
    for name, counts in groups.items():
        right, wrong = np.transpose(counts)
        print(
            f"{name:28} {right.mean():4.0f} right, {wrong.mean():5.1f} wrong a pair; "
            f"at worst {wrong.max()}; over 5 in {np.sum(wrong > 5)} of {len(wrong)}"
        )


if __name__ == "__main__":
    main()
