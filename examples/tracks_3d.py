"""Prints the longest tracks of a replay, with their first and last positions in space.

    crossband replay recording --calibration stereo.yaml --output matches.jsonl
    python tracks_3d.py matches.jsonl

The calibration must be metric. A `Subscriber` can replace `read_matches`.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from crossband import read_matches
from crossband.wire import MatchMessage


def collect_tracks(messages: Iterable[MatchMessage]) -> dict[int, list[np.ndarray]]:
    """Returns each track's positions, in the visible camera's frame at the time."""
    tracks = defaultdict(list)
    for message in messages:
        if message.track_id is not None and message.position_xyz is not None:
            has_depth = np.isfinite(message.position_xyz[:, 2])
            rows = zip(message.track_id[has_depth], message.position_xyz[has_depth], strict=True)
            for track_id, xyz in rows:
                tracks[int(track_id)].append(xyz)
    return tracks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="a .jsonl or .mcap file")
    parser.add_argument("--count", type=int, default=10, help="how many tracks to print")
    options = parser.parse_args()
    if not (tracks := collect_tracks(read_matches(options.path))):
        sys.exit(f"{options.path} has no tracks with positions: replay with a metric calibration")
    for track_id in sorted(tracks, key=lambda key: -len(tracks[key]))[: options.count]:
        first, last = (" ".join(f"{v:.2f}" for v in tracks[track_id][n]) for n in (0, -1))
        print(f"track {track_id}: {len(tracks[track_id])} frames, from {first} to {last}")


if __name__ == "__main__":
    main()
