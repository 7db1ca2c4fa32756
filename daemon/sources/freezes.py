"""Distinguishing a frozen camera from a static scene.

`StaleFrameTracker` finds frames that show nothing new, and needs every frame but no calibration.
`detect_freeze` then decides whether the other camera has seen motion in the overlap since.
"""

from collections import deque
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from crossband.frames import MODALITIES, SECOND, Freeze, Image, Modality, Pair
from crossband.geometry import Calibration, is_inside
from crossband.images import is_blank, is_dark, to_grayscale

Thumbnail = NDArray[np.float32]  # (60, 80), normalized so that a change of gain has no effect
Box = tuple[int, ...]  # x, y, width, height

_THUMBNAIL_SIZE = (80, 60)
_HANNING_WINDOW = cv2.createHanningWindow(_THUMBNAIL_SIZE, cv2.CV_32F)
_MAX_REPEAT_NS = 120_000_000  # an 8.6 Hz camera in a 30 Hz stream repeats a frame this long
_MAX_VISIBLE_REPEAT_NS = SECOND // 2  # video codecs repeat a static view exactly for a while
_MOTION_INTERVAL_NS = SECOND // 2  # over which movement shows, and warming does not


class _Snapshot:
    """Both images of a pair, with cached thumbnails."""

    def __init__(self, pair: Pair) -> None:
        self.images = {"visible": pair.visible.image, "thermal": pair.thermal.image}
        self.time_ns = pair.visible.time_ns
        self._thumbnails: dict[tuple[Modality, Box | None], Thumbnail] = {}

    def get_thumbnail(self, modality: Modality, box: Box | None = None) -> Thumbnail:
        if (modality, box) not in self._thumbnails:
            self._thumbnails[modality, box] = _make_thumbnail(self.images[modality], box)
        return self._thumbnails[modality, box]


class StaleFrame(NamedTuple):
    """One camera's frame, which shows nothing new since `reference`."""

    modality: Modality
    reference: _Snapshot
    recent: _Snapshot  # about `_MOTION_INTERVAL_NS` before `current`, and not before `reference`
    current: _Snapshot
    repeat_ns: int  # for how long the image has been exactly the same

    @property
    def age_ns(self) -> int:
        return self.current.time_ns - self.reference.time_ns

    @property
    def is_brief_repeat(self) -> bool:
        return self.repeat_ns > 0 and self.age_ns <= _MAX_REPEAT_NS


class StaleFrameTracker:
    """Tracks when each camera last showed something new."""

    def __init__(self) -> None:
        self._cameras = [_CameraHistory(modality) for modality in reversed(MODALITIES)]

    def find_stale_frames(self, pair: Pair) -> list[StaleFrame]:
        """Call it with every pair, in order."""
        snapshot = _Snapshot(pair)
        return [stale for camera in self._cameras if (stale := camera.add_snapshot(snapshot))]


def detect_freeze(stale_frames: list[StaleFrame], calibration: Calibration | None) -> Freeze | None:
    """Returns the first stale camera whose partner has seen motion, within their overlap."""
    for stale in stale_frames:
        if _has_scene_moved(stale, calibration) and not is_blank(
            stale.current.images[stale.modality]
        ):
            return Freeze(stale.modality, is_brief=stale.age_ns <= _MAX_REPEAT_NS)
    return None


class _CameraHistory:
    def __init__(self, modality: Modality) -> None:
        self._modality = modality
        self._reference: _Snapshot | None = None
        self._recent: deque[_Snapshot] = deque(maxlen=2)
        self._previous_image: Image | None = None
        self._changed_ns = 0  # when any pixel last changed
        self._static_ns = 0  # when the image was last new, or repeated beyond _MAX_REPEAT_NS

    def add_snapshot(self, current: _Snapshot) -> StaleFrame | None:
        image, now_ns, reference = current.images[self._modality], current.time_ns, self._reference
        is_repeat = self._previous_image is not None and _is_equal(image, self._previous_image)
        self._previous_image = image
        if not is_repeat:
            self._changed_ns = now_ns
        elif now_ns - self._changed_ns > _MAX_REPEAT_NS:
            self._static_ns = now_ns
        if (
            reference
            and reference.time_ns <= now_ns
            and (is_repeat or self._is_codec_noise(current, reference))
        ):
            if now_ns - self._recent[-1].time_ns >= _MOTION_INTERVAL_NS:
                self._recent.append(current)
            repeat_ns = now_ns - self._changed_ns
            return StaleFrame(self._modality, reference, self._recent[0], current, repeat_ns)
        self._reference, self._changed_ns = current, now_ns
        self._recent.extend([current] * 2)
        # A thermal shutter's freeze is short, so it must be suspected from its first frame.
        self._static_ns = now_ns if self._modality == "thermal" else now_ns - SECOND
        return None

    def _is_codec_noise(self, current: _Snapshot, reference: _Snapshot) -> bool:
        """A lossy codec alters a frozen frame at times, whereas a live sensor alters each one."""
        is_lossy = current.images[self._modality].dtype == np.uint8
        if not is_lossy or current.time_ns - self._static_ns >= SECOND:
            return False
        first, second = (
            current.get_thumbnail(self._modality),
            reference.get_thumbnail(self._modality),
        )
        return _measure_changed_fraction(first, second, min_contrast=0.025) <= 0.002


def _has_scene_moved(stale: StaleFrame, calibration: Calibration | None) -> bool:
    snapshots = stale.current, stale.reference
    if stale.modality == "visible":
        if stale.repeat_ns > _MAX_VISIBLE_REPEAT_NS and _has_panned(
            *(snapshot.get_thumbnail("thermal") for snapshot in snapshots)
        ):
            return True
        return stale.age_ns > SECOND and _has_lit_object_moved(stale, calibration)
    box = _get_overlap_box(stale.current.images["visible"], calibration)
    current, reference = (snapshot.get_thumbnail("visible", box) for snapshot in snapshots)
    if stale.repeat_ns > _MAX_REPEAT_NS:
        return _measure_changed_fraction(current, reference, min_contrast=0.08) > 0.005
    return _has_panned(current, reference)


def _has_lit_object_moved(stale: StaleFrame, calibration: Calibration | None) -> bool:
    """Whether something moved in the thermal view at a place where the visible camera has light."""
    change = cv2.absdiff(
        stale.current.get_thumbnail("thermal"), stale.recent.get_thumbnail("thermal")
    )
    rows, columns = np.nonzero(change > max(0.25, 8 * float(np.median(change))))  # above noise
    visible, thermal = stale.current.images.values()
    sizes = (visible.shape[1], visible.shape[0]), (thermal.shape[1], thermal.shape[0])
    fractions = (np.column_stack([columns, rows]) + 0.5) / _THUMBNAIL_SIZE
    if calibration and calibration.sizes == sizes:
        xy = calibration.to_visible(fractions * sizes[1] - 0.5)
    else:
        xy = fractions * sizes[0] - 0.5
    x, y = xy[is_inside(xy, sizes[0])].astype(int).T
    return len(x) > 0.005 * change.size and not is_dark(visible[y, x][None])


def _get_overlap_box(visible: Image, calibration: Calibration | None) -> Box | None:
    if calibration is None or calibration.visible_size != visible.shape[1::-1]:
        return None
    return tuple(cv2.boundingRect(calibration.overlap[0].clip(0).astype(np.int32)))


def _make_thumbnail(image: Image, box: Box | None) -> Thumbnail:
    if box and box[0] < image.shape[1] and box[1] < image.shape[0]:
        image = image[box[1] : box[1] + box[3], box[0] : box[0] + box[2]]
    gray = to_grayscale(cv2.resize(image, (240, 180), interpolation=cv2.INTER_NEAREST))
    small = cv2.resize(gray.astype(np.float32), _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    low, middle, high = np.sort(small, axis=None)[[240, 2400, 4560]]  # 5%, 50%, 95%
    return (small - middle) / max(high - low, 1e-6)


def _is_equal(first: Image, second: Image) -> bool:
    row = len(first) // 2
    if first.shape != second.shape or first[row].tobytes() != second[row].tobytes():
        return False
    return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")


def _measure_changed_fraction(first: Thumbnail, second: Thumbnail, min_contrast: float) -> float:
    return np.count_nonzero(cv2.absdiff(first, second) > min_contrast) / first.size


def _has_panned(first: Thumbnail, second: Thumbnail) -> bool:
    """Whether the whole view moved, which a change of lighting does not imitate."""
    if _measure_changed_fraction(first, second, min_contrast=0.03) <= 0.15:
        return False
    shift, peak = cv2.phaseCorrelate(first * _HANNING_WINDOW, second * _HANNING_WINDOW)
    return bool(np.linalg.norm(shift) > 0.3 or peak < 0.2)
