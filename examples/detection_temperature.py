"""Prints the temperature inside a box of the visible image, for each pair of a radiometric rig.

    crossband run --visible /dev/video0 --thermal /dev/video2
    python detection_temperature.py 100 140 130 210

Replace the fixed box with your detector's, run on `message.visible_image`.
"""

import argparse

import numpy as np

from crossband import Subscriber
from crossband.wire import DEFAULT_ENDPOINT, MatchMessage

MIN_CONFIDENCE = 0.5
ZERO_CELSIUS_KELVIN = 273.15


def measure_temperature(message: MatchMessage, box: list[int], kelvin_per_count: float) -> float:
    """Returns the median in Celsius over the box's well-registered pixels; NaN if it has none."""
    if message.registration is None or message.thermal_image is None:
        return np.nan
    x0, y0, x1, y1 = box
    counts = message.registration.warp_thermal(message.thermal_image, "linear")[y0:y1, x0:x1]
    counts = counts[message.registration.confidence[y0:y1, x0:x1] >= MIN_CONFIDENCE]
    return np.median(counts) * kelvin_per_count - ZERO_CELSIUS_KELVIN if counts.size else np.nan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("box", type=int, nargs=4, help="x0 y0 x1 y1, in visible pixels")
    parser.add_argument("--endpoint", default=DEFAULT_ENDPOINT)
    parser.add_argument("--kelvin-per-count", type=float, default=0.01, help="as a Lepton's")
    options = parser.parse_args()
    with Subscriber(options.endpoint, frames=True, registration=True) as subscriber:
        for message in subscriber:
            celsius = measure_temperature(message, options.box, options.kelvin_per_count)
            print(f"frame {message.visible_frame}: {celsius:.2f} C", flush=True)


if __name__ == "__main__":
    main()
