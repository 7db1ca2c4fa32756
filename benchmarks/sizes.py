"""Times the Matcher's interfaces from 160x120 to 4K, on simulated frames."""

from functools import partial

from gpu import measure_median_seconds

from crossband import Matcher
from crossband.simulation.rig import SimulatedRig

SIZES = [
    ((640, 480), (160, 120)),
    ((640, 480), (640, 480)),
    ((3840, 2160), (640, 512)),
    ((1280, 1024), (1280, 1024)),
]


def register_and_warp(matcher, visible, thermal):
    return matcher.register(visible, thermal).warp_thermal(thermal, "linear")


def main():
    for sizes in SIZES:
        rig = SimulatedRig(0, *sizes)
        matcher = Matcher(rig.get_calibration())
        pairs = [(rig.render_visible(index), rig.render_thermal(index)) for index in range(24)]
        seconds = {
            "match": measure_median_seconds(matcher.match, pairs),
            "match_batch": measure_median_seconds(matcher.match_batch, [[pairs]] * 3) / len(pairs),
            "register": measure_median_seconds(matcher.register, pairs),
            "with a warp": measure_median_seconds(partial(register_and_warp, matcher), pairs),
        }
        name = " beside ".join(f"{width}x{height}" for width, height in sizes)
        print(f"{name}:", ", ".join(f"{key} {1000 * s:.1f} ms" for key, s in seconds.items()))


if __name__ == "__main__":
    main()
