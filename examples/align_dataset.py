"""Aligns a data set of independent pairs, and carries its visible labels into the thermal images.

    python align_dataset.py dataset aligned

`dataset` holds visible/, thermal/ and, optionally, label images in labels/, under equal names.
Without labels, `crossband register dataset --per-pair --to thermal --output aligned` does the same.
"""

import argparse
from pathlib import Path

import cv2

from crossband import CrossbandError, Matcher, estimate_calibration


def align_pair(matcher: Matcher, dataset: Path, name: str, output: Path) -> None:
    visible, thermal = (
        cv2.imread(str(dataset / modality / name), cv2.IMREAD_UNCHANGED)
        for modality in ("visible", "thermal")
    )
    calibration = estimate_calibration([(visible, thermal)], matcher)
    registration = matcher.with_calibration(calibration).register(visible, thermal)
    layers = {"thermal": thermal, "visible": registration.warp_visible(visible, "linear")}
    if (labels_path := dataset / "labels" / name).exists():
        labels = cv2.imread(str(labels_path), cv2.IMREAD_UNCHANGED)
        layers["labels"] = registration.warp_visible(labels, "nearest")
    for layer, image in layers.items():
        (output / layer).mkdir(exist_ok=True)
        cv2.imwrite(str(output / layer / f"{Path(name).stem}.png"), image)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("output", type=Path, help="a new directory")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists")
    options.output.mkdir(parents=True)
    matcher = Matcher()
    for path in sorted((options.dataset / "visible").iterdir()):
        try:
            align_pair(matcher, options.dataset, path.name, options.output)
        except CrossbandError as error:
            print(f"skipped {path.name}: {error}")


if __name__ == "__main__":
    main()
