"""Times a matcher for `crossband bench`."""

import resource
import sys
from collections import defaultdict
from collections.abc import Iterable
from time import perf_counter

import numpy as np

from crossband.errors import CrossbandError
from crossband.frames import Image
from crossband.models.matching.matcher import Matcher


def benchmark_matcher(
    matcher: Matcher, pairs: Iterable[tuple[Image, Image]], start_time: float
) -> dict[str, list[dict[str, object]]]:
    """Tables by title. Start-up runs from `start_time`, by `perf_counter`, to the first result."""
    seconds, counts, first_result_time = defaultdict(list), [], None
    for pair in pairs:
        before = perf_counter()
        matches = matcher.match(*pair)
        after = perf_counter()
        if first_result_time is None:
            first_result_time = after
            continue
        for stage, duration in (matches.stage_seconds | {"match": after - before}).items():
            seconds[stage].append(duration)
        counts.append(len(matches))
    if first_result_time is None or not counts:
        raise CrossbandError("the recording has fewer than 2 pairs, and the first only warms up")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, else kB
    summary = {
        "device": matcher.device,
        "threads": matcher.threads,
        "pairs": len(counts),
        "matches": round(float(np.mean(counts))),
        "start_up_s": round(first_result_time - start_time, 2),
        "peak_memory_mb": round(peak / (1e6 if sys.platform == "darwin" else 1e3)),
    }
    return {
        "Time by stage": [
            {
                "stage": stage,
                "p50_ms": _compute_percentile_ms(duration, 50),
                "p99_ms": _compute_percentile_ms(duration, 99),
            }
            for stage, duration in seconds.items()
        ],
        "Whole": [summary],
    }


def _compute_percentile_ms(seconds: list[float], percentile: int) -> float:
    return round(1000 * float(np.percentile(seconds, percentile)), 2)
