"""Time to read each kind of recording and to draw the view, for small and 4K frames.

python benchmarks/sources.py [PAIR_COUNT] [THREADS]
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

import cv2
import numpy as np
from bags import STEP_NS, THERMAL, VISIBLE, get_typestore_for, make_image_message, write_bag
from messages import MATCHES, STATUS
from synthetic_video import write_image, write_video

from crossband import Registration, wire
from crossband.daemon.sources.pair_source import PlaybackSource
from crossband.daemon.sources.recordings.base import Playback
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.daemon.viewer.composite import CompositeImage
from crossband.daemon.viewer.snapshot import Snapshot
from crossband.frames import Frame, Pair
from crossband.geometry import make_point_grid
from crossband.images import encode_jpeg
from crossband.simulation.rig import SimulatedRig

RIGS = {
    "640x480": SimulatedRig(),
    "4K": SimulatedRig(visible_size=(3840, 2160), thermal_size=(640, 512), thermal_bits=16),
}


def write_recordings(directory, pairs):
    visibles, thermals = zip(*pairs, strict=True)
    (directory / "video").mkdir()
    write_video(directory / "video/visible.mp4", visibles, "libx264")
    write_video(directory / "video/thermal.mkv", thermals)
    for number, (visible, thermal) in enumerate(pairs):
        write_image(directory / f"images/visible/{number}.jpg", visible)
        write_image(directory / f"images/thermal/{number}.png", thermal)
    bags = {}
    for name in ("ros1", "sqlite3", "mcap"):
        entries, store = [], get_typestore_for(name)
        for number, (visible, thermal) in enumerate(pairs, 1):
            time_ns = number * STEP_NS
            entries.append((VISIBLE, time_ns, make_image_message(visible, "rgb8", time_ns, store)))
            entries.append((THERMAL, time_ns, make_image_message(thermal, None, time_ns, store)))
        bags[name] = write_bag(directory / name, entries, name)
    return {"video": directory / "video", "images": directory / "images"} | bags


def print_time(label, pair_count, function, *arguments):
    wall, cpu = time.perf_counter(), time.process_time()
    function(*arguments)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(
        f"  {label:12} {1e3 * wall / pair_count:7.1f} ms a pair, {1e3 * cpu / pair_count:7.1f} CPU"
    )


def read_recording(recording):
    with PlaybackSource(recording) as source:
        for _ in source:
            pass


def time_viewer(rig, pairs):
    calibration = rig.get_calibration()
    visible_xy = make_point_grid(rig.visible_size, 25)
    message = replace(
        MATCHES,
        visible_size=rig.visible_size,
        thermal_size=rig.thermal_size,
        visible_xy=visible_xy,
        thermal_xy=calibration.to_thermal(visible_xy) + 3,
        score=np.linspace(0.5, 1, len(visible_xy)),
        calibration=calibration,
    )
    composite = CompositeImage(rig.visible_size, rig.thermal_size)

    def make_message():
        field = np.ones((64, 80, 3), np.float32)
        return replace(message, registration=Registration(calibration, field, np.diag([8.0, 8, 1])))

    def make_preview(pair):
        return wire.PreviewMessage("", "", 0, *(encode_jpeg(image, 1024) for image in pair))

    def render_pair(pair):
        frames = (Frame(image, 0, 0) for image in pair)
        composite.draw_pair(make_message(), Pair(*frames), STATUS, [])

    preview = make_preview(pairs[0])
    for label, function in {
        "preview": make_preview,
        "page update": lambda _: Snapshot(make_message(), preview).page_data,
        "--render": render_pair,
    }.items():
        print_time(label, len(pairs), list, map(function, pairs))


def main(pair_count=30, threads=2):
    cv2.setNumThreads(threads)
    for name, rig in RIGS.items():
        print(name)
        pairs = [
            (rig.render_visible(number), rig.render_thermal(number)) for number in range(pair_count)
        ]
        with tempfile.TemporaryDirectory() as directory:
            for label, path in write_recordings(Path(directory), pairs).items():
                recording = open_recording(path, playback=Playback(threads=threads))
                print_time(label, pair_count, read_recording, recording)
        time_viewer(rig, pairs)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
