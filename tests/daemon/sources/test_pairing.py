import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossband.daemon.sources.cameras.clocks import CameraClock
from crossband.daemon.sources.pairing import LivePairer, pair_by_time
from crossband.frames import MODALITIES, SECOND, Frame, FrameCounter

MS = 1_000_000
IMAGE = np.zeros((2, 2), np.uint8)
times = st.lists(st.integers(0, 2000), unique=True, max_size=40).map(sorted)


@given(times, times, st.integers(0, 100))
def test_recorded_pairing_loses_nothing_and_pairs_mutual_nearest(first, second, tolerance):
    streams = [[Frame(IMAGE, 0, time_ns) for time_ns in stream] for stream in (first, second)]
    unpaired = []
    pairs = pair_by_time(*streams, tolerance, on_unpaired=unpaired.append)
    merged = [(visible.time_ns, thermal.time_ns) for visible, thermal in pairs]
    for index, (modality, stream) in enumerate(zip(MODALITIES, streams, strict=True)):
        paired = [pair[index] for pair in merged]
        assert paired == sorted(set(paired))
        assert len(paired) + unpaired.count(modality) == len(stream)
    assert all(abs(a - b) <= tolerance for a, b in merged)
    for a, b in ((a, b) for a in first for b in second if abs(a - b) <= tolerance):
        other_gaps = [abs(t - b) for t in first if t != a] + [abs(t - a) for t in second if t != b]
        if abs(a - b) < min(other_gaps, default=np.inf):
            assert (a, b) in merged


def run_live_pairer(captures, delays_ms, tolerance_ns=None):
    """Feeds two cameras' capture times to a pairer in their order of arrival."""
    counter, pairs = FrameCounter(), []
    pairer = LivePairer(counter, tolerance_ns)
    arrivals = [
        (time_ns + delay * MS, modality, number, time_ns)
        for modality, stream, delay in zip(MODALITIES, captures, delays_ms, strict=True)
        for number, time_ns in enumerate(stream)
    ]
    for arrived_ns, modality, number, time_ns in sorted(arrivals):
        pairs += pairer.add_frame(
            modality, Frame(IMAGE, number, int(time_ns), "unix", int(arrived_ns))
        )
    pairer.discard_frames()
    return pairs, counter, pairer


def sample_capture_times(rate, rng, jitter_ms=2.0, lost=0.0):
    ticks = (np.arange(int(6 * rate)) + rng.random()) * SECOND / rate
    ticks += rng.uniform(-jitter_ms, jitter_ms, len(ticks)) * MS
    return ticks[rng.random(len(ticks)) >= lost].astype(np.int64)


rates, delays = st.sampled_from([8.6, 25, 30, 60]), st.tuples(*[st.integers(0, 400)] * 2)


@given(st.integers(0, 10**6), rates, rates, delays, st.floats(0, 0.5))
def test_live_pairing_accounts_for_every_frame_and_keeps_order(seed, first, second, delay, lost):
    rng = np.random.default_rng(seed)
    captures = (
        sample_capture_times(first, rng, lost=lost),
        sample_capture_times(second, rng, lost=lost),
    )
    pairs, counter, _ = run_live_pairer(captures, delay, 25 * MS)
    assert all(abs(pair.skew_ns) <= 25 * MS for pair in pairs)
    for modality, frames in zip(MODALITIES, captures, strict=True):
        numbers = [getattr(pair, modality).number for pair in pairs]
        assert numbers == sorted(set(numbers))
        assert len(pairs) + sum(counter.get_drop_counts(modality).values()) == len(frames)


@given(st.integers(0, 10**6), delays)
def test_each_slow_thermal_frame_gets_a_close_visible_one(seed, delay):
    rng = np.random.default_rng(seed)
    visible, thermal = sample_capture_times(30, rng), sample_capture_times(8.6, rng)
    pairs = run_live_pairer((visible, thermal), delay)[0]
    assert len(pairs) >= len(thermal) - 2
    assert max(abs(pair.skew_ns) for pair in pairs) <= 23 * MS


def test_a_wide_tolerance_still_waits_for_the_closer_frame():
    ticks = np.arange(30) * 33 * MS
    pairs = run_live_pairer((ticks, ticks[3::3]), (20, 0), 500 * MS)[0]
    assert [pair.skew_ns for pair in pairs] == [0] * 9


def test_when_nothing_pairs_the_skew_is_given():
    ticks = np.arange(20) * 100 * MS
    pairs, _, pairer = run_live_pairer((ticks, ticks + 30 * MS), (0, 0), 5 * MS)
    assert not pairs and "30 ms after" in pairer.describe_skew()


def estimate_times(clock, timestamps, arrivals):
    to_unix = time.time_ns() - time.monotonic_ns()
    estimates = [
        clock.estimate_capture_time(int(s), int(a))[0]
        for s, a in zip(timestamps, arrivals, strict=True)
    ]
    return np.array(estimates) - to_unix


@given(st.integers(0, 10**6), st.integers(-(10**15), 10**15), st.floats(-2e-4, 2e-4))
def test_an_independent_clock_is_followed_through_jitter_drift_and_a_restart(seed, epoch, drift):
    captured = 10**16 + np.arange(600) * 33 * MS
    timestamps = (captured - captured[0]) * (1 + drift) + epoch
    timestamps[300:] -= 3600 * SECOND
    delays = np.random.default_rng(seed).exponential(10 * MS, 600).astype(np.int64)
    arrivals = np.maximum.accumulate(captured + delays)
    errors = (
        estimate_times(CameraClock(is_relative=True), timestamps, arrivals) - captured
    ).reshape(2, -1)
    assert np.percentile(np.abs(errors[:, 60:]), 95) < 2 * MS  # arrival alone is 30 ms off


@pytest.mark.parametrize("fault", ["burst on connecting", "backlog", "paused clock"])
def test_a_time_that_is_not_uncertain_is_accurate(fault):
    captured = 10**16 + np.arange(150) * 33 * MS
    timestamps, arrivals = captured - captured[0], captured.copy()
    if fault == "burst on connecting":
        arrivals[:20] = arrivals[20]
    elif fault == "backlog":
        arrivals[50:110] = arrivals[110]
    else:
        timestamps[50:] -= 25 * MS
        captured[50:] += 900 * MS
        arrivals = captured
    clock, to_unix = CameraClock(is_relative=True), time.time_ns() - time.monotonic_ns()
    estimates = [
        clock.estimate_capture_time(int(s), int(a))
        for s, a in zip(timestamps, arrivals, strict=True)
    ]
    errors = [t.time_ns - to_unix - c for t, c in zip(estimates, captured, strict=True) if not t[2]]
    assert len(errors) > 80 and np.abs(errors).max() < 16 * MS


@pytest.mark.parametrize("timestamp", [0, None, 77])
def test_zero_missing_and_stuck_stamps_fall_back_to_arrival(timestamp):
    clock, now = CameraClock(is_relative=False), time.monotonic_ns()
    first, second = (clock.estimate_capture_time(timestamp, now + n * SECOND)[0] for n in (0, 5))
    assert second - first == pytest.approx(5 * SECOND, abs=SECOND)


def test_stamps_on_the_hosts_clock_or_a_shared_one_are_kept():
    visible, thermal = CameraClock(is_relative=False), CameraClock(is_relative=False)
    visible.peer, thermal.peer = thermal, visible
    timestamp = time.time_ns() - 200 * MS
    assert visible.estimate_capture_time(timestamp, time.monotonic_ns()) == (
        timestamp,
        "unix",
        False,
    )
    visible.estimate_capture_time(-(10**15), time.monotonic_ns())
    assert thermal.estimate_capture_time(5 - 10**15, time.monotonic_ns()) == (
        5 - 10**15,
        "sender",
        False,
    )
