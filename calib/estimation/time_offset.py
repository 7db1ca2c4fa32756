"""The time offset between two streams, from the motion that both see.

Optical flow is the same in every spectrum, and smooth enough that a coarse alignment suffices.
Comparing positions instead would confuse a time offset during a pan with a translation.
"""

from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.typing import NDArray

from crossband.calib.estimation.image_pairs import (
    GrayPair,
    get_image_size,
    make_thumbnail,
    resize_image,
)
from crossband.frames import SECOND, Image, Pair
from crossband.geometry import Calibration, Size
from crossband.geometry.homography import Matrix, make_resize_matrix
from crossband.images import to_uint8

MAX_OFFSET_SECONDS = 2.0  # and at most a third of the clip
MIN_FRAMES, MAX_FRAMES = 20, 300
_MAX_GAP_SECONDS = 0.35  # between consecutive frames of a video
_MIN_FRAME_SIMILARITY = 0.1  # below it, consecutive frames are separate photographs
_STORED_SIDE, _FLOW_SIZE, _CELL_GRID = 320, (224, 160), (14, 10)
_SAMPLE_SECONDS = 1 / 120  # the resampling interval, and the step between the offsets tried
_VELOCITY_SAMPLES = 12  # over which a velocity is measured
_MIN_CORRELATION = 0.025

Velocities = NDArray[np.float64]  # (samples, cells * 2)


@dataclass
class VideoClip:
    """Consecutive downscaled pairs. A discontinuity restarts the clip unless it is long enough."""

    times_ns: list[tuple[int, int]] = field(default_factory=list)  # visible, thermal
    pairs: list[GrayPair] = field(default_factory=list)
    is_complete: bool = False
    restart_count: int = 0
    time_offset_ns: int = 0  # under which the frames were paired

    def add_pair(self, pair: Pair) -> None:
        if self.is_complete:
            return
        gray = GrayPair(
            *(make_thumbnail(f.image, _STORED_SIDE) for f in (pair.visible, pair.thermal))
        )
        if self.pairs and not self._is_consecutive(pair, gray):
            self.is_complete = self.is_usable
            if self.is_complete:
                return
            self.times_ns, self.pairs, self.restart_count = [], [], self.restart_count + 1
        self.times_ns.append((pair.visible.time_ns, pair.thermal.time_ns))
        self.pairs.append(gray)
        self.time_offset_ns = pair.time_offset_ns
        self.is_complete = len(self.pairs) >= MAX_FRAMES

    @property
    def is_usable(self) -> bool:
        return len(self.pairs) >= MIN_FRAMES

    @property
    def seconds(self) -> float:
        return (self.times_ns[-1][0] - self.times_ns[0][0]) / SECOND

    @property
    def interval_ns(self) -> float:
        return float(np.median(np.diff(self.times_ns, axis=0)))

    def _is_consecutive(self, pair: Pair, gray: GrayPair) -> bool:
        if pair.time_offset_ns != self.time_offset_ns:
            return False
        gap, previous = (pair.visible.time_ns - self.times_ns[-1][0]) / SECOND, self.pairs[-1]
        similarity = gray.signature @ previous.signature if gray.sizes == previous.sizes else 0
        return bool(0 < gap <= _MAX_GAP_SECONDS and similarity > _MIN_FRAME_SIMILARITY)


def estimate_time_offset(clip: VideoClip, calibration: Calibration) -> int | None:
    """Returns nanoseconds to add to thermal times; None unless known to within a frame."""
    times = (np.array(clip.times_ns) - clip.times_ns[0][0]) / SECOND
    sample_times = np.arange(times[0].max(), times[-1].min(), _SAMPLE_SECONDS)
    low, high = calibration.overlap[1].min(axis=0), calibration.overlap[1].max(axis=0)
    x, y = np.divide(_FLOW_SIZE, high - low)
    from_thermal = np.array([[x, 0, -x * low[0]], [0, y, -y * low[1]], [0, 0, 1]])
    from_visible = from_thermal @ calibration.homography
    positions = (
        _integrate_flow([p.visible for p in clip.pairs], from_visible, calibration.visible_size),
        _integrate_flow([p.thermal for p in clip.pairs], from_thermal, calibration.thermal_size),
    )
    visible, thermal = (
        _resample_velocities(*camera, sample_times)
        for camera in zip(positions, times.T, strict=True)
    )
    max_lag = min(round(MAX_OFFSET_SECONDS / _SAMPLE_SECONDS), len(visible) // 3)
    # Alternate cells give two estimates, which are unlikely to agree by chance.
    is_even = np.indices((*_CELL_GRID[::-1], 2))[:2].sum(axis=0).ravel() % 2 == 0
    first, second = (_find_lag(visible[:, c], thermal[:, c], max_lag) for c in (is_even, ~is_even))
    if first is None or second is None or abs(first - second) * SECOND > clip.interval_ns:
        return None
    return round((first + second) / 2 * 1000) * (SECOND // 1000)


def _integrate_flow(images: list[Image], to_flow: Matrix, size: Size) -> NDArray[np.float64]:
    """Returns (frames, cells * 2): each cell's accumulated flow since the first frame."""
    doubled_size = 2 * _FLOW_SIZE[0], 2 * _FLOW_SIZE[1]
    warp = to_flow @ make_resize_matrix(get_image_size(images[0]), size)
    warp = make_resize_matrix(_FLOW_SIZE, doubled_size) @ warp
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    flow.setFinestScale(1)

    def warp_image(image: Image) -> Image:
        doubled = cv2.warpPerspective(image, warp, doubled_size, borderMode=cv2.BORDER_REPLICATE)
        return to_uint8(resize_image(doubled, _FLOW_SIZE))

    frames = [warp_image(image) for image in images]
    steps = [
        cv2.resize(flow.calc(before, after, None), _CELL_GRID, interpolation=cv2.INTER_AREA).ravel()  # type: ignore[call-overload]
        for before, after in zip(frames[:1] + frames, frames, strict=False)
    ]
    return np.cumsum(steps, axis=0, dtype=np.float64)


def _resample_velocities(positions: NDArray, times: NDArray, sample_times: NDArray) -> Velocities:
    resampled = np.column_stack([np.interp(sample_times, times, cell) for cell in positions.T])
    return resampled[_VELOCITY_SAMPLES:] - resampled[:-_VELOCITY_SAMPLES]


def _find_lag(visible: Velocities, thermal: Velocities, max_lag: int) -> float | None:
    """Returns the seconds by which the thermal signal leads, if the correlation has one peak."""
    if max_lag < _VELOCITY_SAMPLES:
        return None
    lags = np.arange(-max_lag, max_lag + 1)
    scores = np.array([_correlate_at_lag(visible, thermal, lag) for lag in lags.tolist()])
    best = int(scores.argmax())
    is_peak = (scores[1:-1] > scores[:-2]) & (scores[1:-1] >= scores[2:])
    other_peaks = scores[1:-1][is_peak & (np.abs(lags[1:-1] - lags[best]) > _VELOCITY_SAMPLES)]
    # Periodic motion, or an offset beyond max_lag, gives a second peak or a deeper trough.
    lowest = scores.min()
    min_score = max(_MIN_CORRELATION, 2 * other_peaks.max(initial=0), 1.3 * lowest, -0.9 * lowest)
    is_unique = scores[best] > min_score and abs(lags[best]) < max_lag
    return float(lags[best] * _SAMPLE_SECONDS) if is_unique else None


def _correlate_at_lag(visible: Velocities, thermal: Velocities, lag: int) -> float:
    """Averages the cells' correlations, cubed to suppress cells that hold only noise."""
    length = len(visible) - abs(lag)
    a, b = visible[max(lag, 0) :][:length], thermal[max(-lag, 0) :][:length]
    a, b = a - a.mean(axis=0), b - b.mean(axis=0)
    ab, aa, bb = (np.einsum("tc,tc->c", *operands) for operands in [(a, b), (a, a), (b, b)])
    return float(np.mean((ab / np.sqrt(aa * bb + 1e-12)) ** 3))
