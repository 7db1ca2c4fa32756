"""Track lengths, drift and cost of `Tracker` on a recording of aligned pairs.

    python benchmarks/tracking.py RECORDING [--pan 1.3 0.45]

With --pan, both cameras' frames move by that many pixels a frame, so the true tracks of a fixed
camera's recording are known.
"""

import argparse
import json
import time
from collections import defaultdict
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from crossband import Matcher, Tracker
from crossband.cli.commands.train import DatasetSettings

WINDOW_FRAMES, MAX_DRIFT_PX = 30, 1.5


def read_pairs(path, frame_count, pan):
    pairs = []
    for index, pair in enumerate(islice(DatasetSettings().open_recording(path, None), frame_count)):
        translation = np.column_stack([np.eye(2), index * np.array(pan)])
        pairs.append(
            [
                cv2.warpAffine(
                    frame.image, translation, frame.size, None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT
                )
                for frame in (pair.visible, pair.thermal)
            ]
        )
    return pairs


def summarize_tracks(results, pan):
    """Survival counts the matches of every tenth frame that appear in each of 30 frames on."""
    tracks = defaultdict(dict)
    for index, matches in enumerate(results):
        for track_id, xy in zip(matches.track_id, matches.visible_xy, strict=True):
            tracks[track_id][index] = xy - index * np.array(pan)
    drifts = []
    for start in range(0, len(results) - WINDOW_FRAMES + 1, 10):
        for track_id in results[start].track_id:
            xy = [
                tracks[track_id].get(start + step, (np.nan,) * 2) for step in range(WINDOW_FRAMES)
            ]
            drifts.append(np.linalg.norm(np.subtract(xy, xy[0]), axis=1).max())
    lengths = np.array([len(track) for track in tracks.values()])
    early = np.array([min(track) <= len(results) - WINDOW_FRAMES for track in tracks.values()])
    return {
        "matches": np.mean([len(matches) for matches in results]),
        "median_length": np.median(lengths),
        "ids_with_30_frames": np.mean(lengths[early] >= WINDOW_FRAMES),
        "survival": np.isfinite(drifts).mean(),
        "survival_without_drift": np.mean(np.less_equal(drifts, MAX_DRIFT_PX)),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recording", type=Path)
    parser.add_argument("--pan", type=float, nargs=2, default=(0, 0), metavar=("X", "Y"))
    parser.add_argument("--frames", type=int, default=60)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    pairs = read_pairs(arguments.recording, arguments.frames, arguments.pan)
    matcher = Matcher(threads=arguments.threads)
    methods = {"match": matcher.match, "update": Tracker(matcher).update}
    results, seconds = defaultdict(list), defaultdict(list)
    for pair in pairs:
        for name, method in methods.items():
            start = time.perf_counter()
            results[name].append(method(*pair))
            seconds[name].append(time.perf_counter() - start)
    metrics = summarize_tracks(results["update"], arguments.pan)
    metrics["untracked_matches"] = np.mean([len(matches) for matches in results["match"]])
    metrics |= {f"{name}_ms": 1000 * np.mean(values[3:]) for name, values in seconds.items()}
    print(json.dumps({name: round(float(value), 3) for name, value in metrics.items()}))


if __name__ == "__main__":
    main()
