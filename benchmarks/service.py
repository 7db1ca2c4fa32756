"""Times the daemon around the matcher: replay, live latency, overload, recordings, record.

Each prints one line. Needs Linux.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from processes import CROSSBAND, Daemon, find_free_endpoint, run_checked
from synthetic_video import write_image

from crossband import FrameSender, Matcher, Subscriber, read_matches
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.simulation.rig import SimulatedRig

RIG = SimulatedRig()


def measure_replay(directory, recording):
    arguments = "replay", recording, "--rate", 0, "--wait-for-subscriber"
    started_ns = time.time_ns()
    with Daemon(arguments, directory) as daemon:
        messages = list(daemon.subscriber)
        usage = os.wait4(daemon.process.pid, 0)[2]
    rate = (len(messages) - 1) / (messages[-1].sent_ns - messages[0].sent_ns) * 1e9
    alone = measure_match_ms(
        [
            (p.visible.image, p.thermal.image)
            for p, _ in zip(open_recording(recording), range(100), strict=False)
        ]
    )
    return (
        f"{len(messages)} pairs at {rate:.0f} a second (Matcher.match alone: {1000 / alone:.0f}), "
        f"first after {(messages[0].sent_ns - started_ns) / 1e9:.1f} s, "
        f"{usage.ru_maxrss / 1024:.0f} MB at most"
    )


def measure_overhead(directory, recording):
    """`replay` to JSON Lines, against a plain loop that decodes and matches the same pairs."""
    matcher, pairs = Matcher(), iter(open_recording(recording))
    first = next(pairs)
    matcher.match(first.visible.image, first.thermal.image)
    started = time.perf_counter()
    count = sum(matcher.match(p.visible.image, p.thermal.image) is not None for p in pairs)
    loop_ms = 1000 * (time.perf_counter() - started) / count
    texts = []
    for tracking in ("on", "off"):
        output = directory / f"{tracking}.jsonl"
        run_checked(*CROSSBAND, "replay", recording, "--output", output, "--tracking", tracking)
        times_ns = [message.sent_ns for message in read_matches(output)]
        replay_ms = np.mean(np.diff(times_ns)) / 1e6
        texts.append(f"tracking {tracking}: {replay_ms:.2f} ms ({replay_ms / loop_ms - 1:+.0%})")
    return f"decoding and match: {loop_ms:.2f} ms a pair; replay with {'; '.join(texts)}"


def measure_live(directory, recording, rate=30, scorer="dense"):
    """From FrameSender.send to Subscriber.recv, on the recording's frames."""
    pairs = zip(open_recording(recording), range(300), strict=False)
    frames = [(pair.visible.image, pair.thermal.image) for pair, _ in pairs]
    alone = measure_match_ms(frames[:60], scorer)
    endpoints = find_free_endpoint(), find_free_endpoint()
    arguments = "run", "--visible", endpoints[0], "--thermal", endpoints[1], "--scorer", scorer
    with Daemon(arguments, directory) as daemon:
        daemon.wait_for_status("disconnected")
        idle = measure_cores(daemon, lambda: time.sleep(3))
        with FrameSender(endpoints[0]) as visible, FrameSender(endpoints[1]) as thermal:
            push_frames(frames[:30], (visible, thermal), rate, daemon.subscriber, [])
            ages = []
            senders = visible, thermal
            busy = measure_cores(
                daemon, lambda: push_frames(frames[30:], senders, rate, daemon.subscriber, ages)
            )
        work = daemon.get_metric("crossband_stage_seconds_sum", stage="match") / daemon.get_metric(
            "crossband_pairs_total"
        )
    median, p99, worst = np.percentile(ages, (50, 99, 100))
    return (
        f"{len(ages)} of {len(frames) - 30} pairs at {rate} Hz, age {median:.1f} ms, "
        f"p99 {p99:.1f}, worst {worst:.1f} "
        f"(match: {alone:.1f} alone, {1000 * work:.1f} in the daemon); "
        f"{busy:.2f} cores, {idle:.3f} while waiting"
    )


def measure_overload(directory, recording):
    return measure_live(directory, recording, scorer="cae")


def measure_kaist_tree(directory, recording):
    """95,000 pairs, all hard links to one small image."""
    for sequence in range(95):
        for camera in ("visible", "lwir"):
            frames = directory / f"set{sequence // 8:02}/V{sequence % 8:03}/{camera}"
            first = write_image(frames / "I00000.jpg", RIG.render_thermal(0)[:16, :16])
            for number in range(1, 1000):
                os.link(first, frames / f"I{number:05}.jpg")
    started = time.perf_counter()
    pairs = open_recording(directory)
    seconds = time.perf_counter() - started
    sizes = [get_resident_mb() for index, _ in enumerate(pairs) if index % 1000 == 0]
    growth = max(sizes) - sizes[0]
    return f"{len(pairs)} pairs open in {seconds:.2f} s; memory grows {growth:.1f} MB as they play"


def measure_record(directory, recording):
    lines = []
    for size in ((640, 480), (1920, 1080)):
        rig = SimulatedRig(visible_size=size, thermal_size=(640, 512), thermal_bits=16)
        frames = [(rig.render_visible(n), rig.render_thermal(n)) for n in range(30)] * 5
        endpoints = find_free_endpoint(), find_free_endpoint()
        command = [*CROSSBAND, "record", directory / str(size[0]), "--seconds", "7"]
        command += ["--visible", endpoints[0], "--thermal", endpoints[1]]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as recorder:
            time.sleep(1)
            with (
                FrameSender(endpoints[0]) as visible,
                FrameSender(endpoints[1]) as thermal,
                Subscriber(find_free_endpoint()) as unused_subscriber,
            ):
                push_frames(frames, (visible, thermal), 30, unused_subscriber, [])
            usage = os.wait4(recorder.pid, 0)[2]
        saved = len(open_recording(directory / str(size[0])))
        cores = (usage.ru_utime + usage.ru_stime) / 5
        lines.append(
            "{}x{} at 30 Hz: ".format(*size) + f"{saved} of {len(frames)} pairs, {cores:.2f} cores"
        )
    return "; ".join(lines)


def push_frames(frames, senders, rate, subscriber, ages_ms):
    started = time.monotonic()
    for number, images in enumerate(frames, 1):
        time_ns = time.time_ns()
        for sender, image in zip(senders, images, strict=True):
            sender.send(image, time_ns)
        while (remaining := started + number / rate - time.monotonic()) > 0:
            if message := subscriber.recv(remaining):
                ages_ms.append((time.time_ns() - message.visible_time_ns) / 1e6)


def measure_match_ms(frames, scorer="dense"):
    matcher, times = Matcher(scorer=scorer), []
    for images in frames:
        started = time.perf_counter()
        matcher.match(*images)
        times.append(time.perf_counter() - started)
    return 1000 * np.median(times)


def measure_cores(daemon, action):
    before, started = daemon.get_metric("crossband_process_cpu_seconds_total"), time.monotonic()
    action()
    used = daemon.get_metric("crossband_process_cpu_seconds_total") - before
    return used / (time.monotonic() - started)


def get_resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


if __name__ == "__main__":
    benchmarks = {
        function.__name__.removeprefix("measure_"): function
        for function in (
            measure_replay,
            measure_overhead,
            measure_live,
            measure_overload,
            measure_kaist_tree,
            measure_record,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path, help="an aligned one, such as M3SVD's lake")
    parser.add_argument("--only", choices=benchmarks, nargs="+", default=list(benchmarks))
    options = parser.parse_args()
    for name in options.only:
        with TemporaryDirectory() as directory:
            print(f"{name}: {benchmarks[name](Path(directory), options.recording)}", flush=True)
