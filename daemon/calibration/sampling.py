"""Samples the pairs that calibration needs from a recording or a live rig."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from crossband.calib.estimation.image_pairs import GrayPair
from crossband.calib.estimation.time_offset import MIN_FRAMES, VideoClip
from crossband.calib.result import CalibrationError
from crossband.daemon.sources.recordings.base import read_until_corrupt
from crossband.daemon.sources.recordings.image_files import ImageRecording
from crossband.daemon.sources.rigs import has_live_sources, open_live_source, open_rig_recording
from crossband.daemon.sources.transforms import RigTransforms
from crossband.errors import CrossbandError
from crossband.frames import SECOND, Pair
from crossband.rig_settings import RigSettings

SAMPLE_PAIR_COUNT = 24
MAX_STILLS_READ = 240
CAMERA_TIMEOUT_SECONDS = 10.0
_READ_BATCH_SIZE = 8

log = logging.getLogger("crossband.calib")


@dataclass
class PairSample:
    """Masked pairs that are spread over a source, and optionally a clip of consecutive ones."""

    transforms: RigTransforms
    clip: VideoClip
    pairs: list[GrayPair] = field(default_factory=list)
    last_blank_pair: GrayPair | None = None

    def add_pair(self, pair: Pair, to_sample: bool = True, to_clip: bool = False) -> bool:
        """Returns whether the pair joined `pairs`, which a blank one does not."""
        pair, count = self.transforms.apply_masks(pair), len(self.pairs)
        if to_sample:
            gray = GrayPair.from_images(pair.visible.image, pair.thermal.image)
            if gray.is_blank:
                self.last_blank_pair = gray
            else:
                self.pairs.append(gray)
        if to_clip and self.pairs:
            self.clip.add_pair(pair)
        return len(self.pairs) > count

    def get_uniform_pairs(self) -> list[GrayPair]:
        """Returns the pairs of the majority's sizes."""
        pairs = self.pairs or [pair for pair in [self.last_blank_pair] if pair]
        if not pairs:
            raise CrossbandError("the sources gave no pair of frames")
        sizes, count = Counter(pair.sizes for pair in pairs).most_common(1)[0]
        if count <= len(pairs) / 2:
            raise CalibrationError(
                f"at most {count} of {len(pairs)} pairs have the same frame sizes, so they are "
                "not of one rig"
            )
        return [pair for pair in pairs if pair.sizes == sizes]


def sample_pairs(
    settings: RigSettings,
    path: Path | None,
    seconds: float,
    offset_ns: int = 0,
    with_clip: bool = False,
) -> PairSample:
    """Samples a whole set of images, or the first `seconds` of video that are not blank."""
    sample = PairSample(RigTransforms(settings), VideoClip(is_complete=not with_clip))
    if path is None and has_live_sources(settings):
        log.info("Watching for %g s: sweep the rig to and fro across the scene", seconds)
        _sample_stream(sample, _read_live_pairs(settings, seconds, offset_ns), seconds)
        return sample
    recording = open_rig_recording(settings, path, offset_ns)
    if not isinstance(recording, ImageRecording):
        _sample_stream(sample, read_until_corrupt(recording), seconds)
        return sample
    _sample_stills(sample, recording, settings.threads or 2)
    if with_clip and len(recording) >= MIN_FRAMES:
        for pair in read_until_corrupt(recording):
            sample.add_pair(pair, to_sample=False, to_clip=True)
            if sample.clip.is_complete or sample.clip.restart_count > 3:
                break
    return sample


def _sample_stream(sample: PairSample, pairs: Iterable[Pair], seconds: float) -> None:
    last_ns, interval_ns = None, seconds * SECOND / SAMPLE_PAIR_COUNT
    for pair in pairs:
        is_due = last_ns is None or abs(pair.visible.time_ns - last_ns) >= interval_ns
        last_ns = pair.visible.time_ns if is_due else last_ns
        sample.add_pair(pair, to_sample=is_due, to_clip=True)
        if len(sample.pairs) >= SAMPLE_PAIR_COUNT:
            return


def _sample_stills(sample: PairSample, recording: ImageRecording, thread_count: int) -> None:
    def read_pair(index: int) -> Pair | CrossbandError:
        try:
            return recording[index]
        except CrossbandError as error:
            return error

    # Every prefix of the golden-ratio sequence is evenly spread.
    fractions = np.arange(MAX_STILLS_READ) * (np.sqrt(5) - 1) / 2 % 1
    indices = list(dict.fromkeys((fractions * len(recording)).astype(int).tolist()))
    with ThreadPoolExecutor(thread_count) as executor:
        while indices and (count := min(SAMPLE_PAIR_COUNT - len(sample.pairs), _READ_BATCH_SIZE)):
            batch, indices = indices[:count], indices[count:]
            for pair in executor.map(read_pair, batch):
                if isinstance(pair, Pair):
                    sample.add_pair(pair)
                elif len(recording) == 1:
                    raise pair
                else:
                    log.warning("Skipped a pair: %s", pair)


def _read_live_pairs(settings: RigSettings, seconds: float, offset_ns: int) -> Iterator[Pair]:
    with open_live_source(settings, offset_ns) as source:
        deadline = None
        while deadline is None or time.monotonic() < deadline:
            if (pair := source.get_pair(CAMERA_TIMEOUT_SECONDS)) is None:
                cause = (source.get_fault() or ("", "the cameras stopped"))[1]
                raise CrossbandError(
                    f"no pair of frames came for {CAMERA_TIMEOUT_SECONDS:g} s: {cause}"
                )
            deadline = deadline or time.monotonic() + seconds
            yield pair
