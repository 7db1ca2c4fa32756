"""Times the interfaces around the matcher on small and large frames of the simulated rig.

Each prints one line for each rig. Needs Linux.
"""

import argparse
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from processes import CROSSBAND, Daemon, find_free_endpoint, run_checked
from synthetic_video import write_calibration, write_image_recording

from crossband import FrameSender, Matcher, Subscriber, Tracker, read_matches
from crossband.simulation.rig import SimulatedRig

RIGS = {
    "160x120": SimulatedRig(0, (160, 120), (160, 120), thermal_bits=16),
    "640x480": SimulatedRig(),
    "1080p": SimulatedRig(0, (1920, 1080), (640, 512), thermal_bits=16),
    "4K": SimulatedRig(0, (3840, 2160), (640, 512), thermal_bits=16),
}
PAIR_COUNT, FRAME_RATE, STREAM_SECONDS = 30, 30, 8


def render_pairs(rig):
    return [
        (rig.render_visible(number), rig.render_thermal(number)) for number in range(PAIR_COUNT)
    ]


def measure_median_ms(function, pairs):
    times = []
    for pair in pairs:
        start_time = time.perf_counter()
        function(*pair)
        times.append(time.perf_counter() - start_time)
    return 1000 * np.median(times)


def measure_command_ms(*arguments):
    """Returns the time for each pair, by the command's own summary and so without start-up."""
    rate = re.search(r"\(([\d.]+) a second\)", run_checked(*CROSSBAND, *arguments))[1]
    return 1000 / max(float(rate), 0.05)


def measure_keypoints(rig, directory):
    matcher, pairs = Matcher(rig.get_calibration()), render_pairs(rig)
    times = {"detected": measure_median_ms(matcher.match, pairs)}
    for count in (10, 1000, 10_000):
        xy = np.random.default_rng(0).uniform(0, 1, (count, 2)) * rig.visible_size
        times[count] = measure_median_ms(matcher.match, [(*pair, xy) for pair in pairs[:10]])
    times["tracked"] = measure_median_ms(Tracker(matcher).update, pairs)
    return ", ".join(f"{name}: {ms:.1f} ms" for name, ms in times.items())


def measure_frames(rig, directory):
    """A live daemon with one frame subscriber that reads, and one that never does."""
    pairs, endpoints = render_pairs(rig), (find_free_endpoint(), find_free_endpoint())
    pairs += pairs[::-1]
    arguments = "run", "--visible", endpoints[0], "--thermal", endpoints[1]
    arguments += "--calibration", write_calibration(directory / "rig.yaml", rig)

    def push_frames(count):
        start_time = time.monotonic()
        for number in range(count):
            time.sleep(max(0, start_time + number / FRAME_RATE - time.monotonic()))
            time_ns = time.time_ns()
            for sender, image in zip((visible, thermal), pairs[number % len(pairs)], strict=True):
                sender.send(image, time_ns)

    with Daemon(arguments, directory) as daemon, ThreadPoolExecutor() as pool:
        daemon.wait_for_status("disconnected")
        with FrameSender(endpoints[0]) as visible, FrameSender(endpoints[1]) as thermal:
            push_frames(2 * FRAME_RATE)
            time.sleep(0.5)
            before_bytes = daemon.get_metric("crossband_process_resident_memory_bytes")
            with (
                Subscriber(daemon.endpoint, frames=True) as subscriber,
                Subscriber(daemon.endpoint, frames=True),
            ):
                subscriber.recv_any(5)
                pushing = pool.submit(push_frames, STREAM_SECONDS * FRAME_RATE)
                ages_ms = [
                    (time.time_ns() - message.visible_time_ns) / 1e6
                    for message in iter(lambda: subscriber.recv(2), None)
                    if message.visible_image is not None
                ]
                pushing.result()
                growth = daemon.get_metric("crossband_process_resident_memory_bytes") - before_bytes
    return (
        f"{len(ages_ms)} of {STREAM_SECONDS * FRAME_RATE} pairs at {FRAME_RATE} Hz, "
        f"{subscriber.lost} lost in transit, median age {np.median(ages_ms):.0f} ms; "
        f"the daemon grew {growth / 2**20:.0f} MB"
    )


def measure_commands(rig, directory):
    recording = write_image_recording(directory / "recording", PAIR_COUNT, rig)
    source = recording, "--calibration", write_calibration(directory / "rig.yaml", rig)
    times = {
        f"{command} to {name}": measure_command_ms(command, *source, "--output", directory / name)
        for command, names in (("replay", ("a.jsonl", "a.mcap")), ("register", ("a", "a.mkv")))
        for name in names
    }
    per_pair = "replay", recording, "--per-pair", "--output", directory / "b.jsonl"
    times["replay --per-pair, one rig"] = measure_command_ms(*per_pair)
    for name in ("a.jsonl", "a.mcap"):
        messages = read_matches(directory / name)
        times[f"read {name}"] = measure_median_ms(next, [(messages,)] * PAIR_COUNT)
    return ", ".join(f"{name}: {ms:.1f} ms" for name, ms in times.items())


def measure_single_pair(rig, directory):
    recording, start_time = write_image_recording(directory, 1, rig), time.perf_counter()
    run_checked(*CROSSBAND, "match", recording / "visible/0.png", recording / "thermal/0.png")
    return f"{time.perf_counter() - start_time:.1f} s, with start-up"


if __name__ == "__main__":
    functions = measure_keypoints, measure_frames, measure_commands, measure_single_pair
    benchmarks = {function.__name__.removeprefix("measure_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=benchmarks, nargs="+", default=list(benchmarks))
    parser.add_argument("--rigs", choices=RIGS, nargs="+", default=list(RIGS))
    options = parser.parse_args()
    for name in options.only:
        for rig_name in options.rigs:
            with TemporaryDirectory() as directory:
                result = benchmarks[name](RIGS[rig_name], Path(directory))
                print(f"{name}, {rig_name}: {result}", flush=True)
