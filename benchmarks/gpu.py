"""Compares a GPU's matches with the CPU's, and times it: gpu.py [RECORDING]."""

import sys
from itertools import islice
from time import perf_counter

import numpy as np

from crossband import Matcher
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.simulation.rig import SimulatedRig

PAIR_COUNT = 320


def compare_matches(first, second):
    """The fraction of all matches that both have, and the pixels between their thermal points."""
    first, second = (
        {tuple(v): t for v, t in zip(m.visible_xy, m.thermal_xy, strict=True)}
        for m in (first, second)
    )
    shared = first.keys() & second.keys()
    distances = [np.linalg.norm(first[xy] - second[xy]) for xy in shared]
    return len(shared) / max(len(first.keys() | second.keys()), 1), distances


def measure_median_seconds(function, arguments):
    durations = []
    for each in arguments:
        start = perf_counter()
        function(*each)
        durations.append(perf_counter() - start)
    return np.median(durations)


def report_scorer(scorer, pairs):
    gpu, cpu = (Matcher(scorer=scorer, device=device) for device in ("cuda", "cpu"))
    match_seconds = measure_median_seconds(gpu.match, pairs)
    register_seconds = measure_median_seconds(gpu.register, pairs)
    batch_seconds = measure_median_seconds(gpu.match_batch, [[pairs]] * 7)
    comparisons = map(compare_matches, gpu.match_batch(pairs), cpu.match_batch(pairs[:10]))
    fractions, distances = zip(*comparisons, strict=True)
    print(
        f"{scorer}: match {1000 * match_seconds:.2f} ms, "
        f"register {1000 * register_seconds:.2f} ms, match_batch {len(pairs) / batch_seconds:.0f} "
        f"pairs/s; {np.mean(fractions):.1%} of matches "
        f"shared with the CPU, a median of {np.median(np.concatenate(distances)):.3f} px apart"
    )


def main():
    if sys.argv[1:]:
        recording = islice(open_recording(sys.argv[1]), PAIR_COUNT)
        pairs = [(pair.visible.image, pair.thermal.image) for pair in recording]
    else:
        rig = SimulatedRig()
        pairs = [
            (rig.render_visible(index), rig.render_thermal(index)) for index in range(PAIR_COUNT)
        ]
    for scorer in ("dense", "2chnet", "cae"):
        report_scorer(scorer, pairs)


if __name__ == "__main__":
    main()
