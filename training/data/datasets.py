"""Recordings as lists of pairs that load on demand, and their split by scene."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from crossband.daemon.sources.recordings.base import Recording, read_until_corrupt
from crossband.daemon.sources.recordings.image_files import ImageRecording
from crossband.errors import CrossbandError
from crossband.frames import Pair
from crossband.geometry import Calibration
from crossband.images import to_uint8
from crossband.models.matching.preprocessing import Image
from crossband.models.matching.warping import WorkingFrame, resolve_calibration

HELD_OUT_FRACTION = 0.1
MIN_SIDE = 96  # working pixels
VALIDATED_PAIR_COUNT = 24
SEGMENT_COUNT = 10  # a sequence whose names show no scenes is split into this many
MIN_SEQUENCES_AS_SCENES = 8  # with at least this many sequences, each counts as one scene
MAX_STREAM_FRAMES = 2000  # taken from a video or a bag, evenly spaced
# KAIST's standard test sets, and the test directories of LLVIP, MSRS and similar data sets.
_TEST_SEQUENCE = re.compile(r"(^|/)(set(0[6-9]|1[01])|test)(/|$)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Sample:
    """One pair of a recording."""

    sequence: str
    name: str
    is_test: bool  # in the data set's standard test split
    load: Callable[[], Image]  # (H, W, 4) uint8 in the working frame: B, G, R, thermal


def list_samples(
    name: str, recording: Recording, calibration: Calibration | None, temporary_directory: Path
) -> list[Sample]:
    """List a recording's pairs. Those without random access are copied to `temporary_directory`."""

    def make_sample(sequence: str, stem: str, load: Callable[[], Image]) -> Sample:
        is_test = bool(_TEST_SEQUENCE.search(sequence))
        return Sample(f"{name}/{sequence}".rstrip("/"), stem, is_test, load)

    if isinstance(recording, ImageRecording):

        def load_pair(index: int) -> Image:
            return _stack_pair(recording[index], calibration)

        return [
            make_sample(entry.sequence, entry.name, partial(load_pair, index))
            for index, entry in enumerate(recording.entries)
        ]
    samples, directory = [], Path(mkdtemp(dir=temporary_directory))
    step = math.ceil((recording.length or 1) / MAX_STREAM_FRAMES)
    for index, pair in enumerate(islice(read_until_corrupt(recording), 0, None, step)):
        np.save(path := directory / f"{index}.npy", _stack_pair(pair, calibration))
        samples.append(make_sample(pair.sequence, str(index), partial(np.load, path)))
    return samples


def validate_samples(samples: list[Sample]) -> None:
    """Load some pairs, and raise if they are too small, constant, or over a tenth unreadable."""
    samples, failures, has_contrast = select_evenly(samples, VALIDATED_PAIR_COUNT), [], False
    for sample in samples:
        try:
            image = sample.load()
        except CrossbandError as error:
            failures.append(f"{sample.sequence}/{sample.name}: {error}")
            continue
        if min(image.shape[:2]) < MIN_SIDE:
            raise CrossbandError(
                f"{sample.sequence}/{sample.name} is too small: {image.shape[1]}x{image.shape[0]} "
                f"working pixels, and each side must be at least {MIN_SIDE}"
            )
        has_contrast |= bool(image.std(axis=(0, 1))[[1, 3]].all())
    if len(failures) > len(samples) / 10 + 1 or len(failures) == len(samples):
        raise CrossbandError(failures[0])
    if not has_contrast:
        raise CrossbandError(
            f"all {len(samples)} pairs checked in {samples[0].sequence!r} have a blank image"
        )


def split_by_scene(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the training pairs, and the held-out pairs, which are of other scenes."""
    sequences = _group_samples(samples, lambda sample: sample.sequence)
    groups = (
        [sequences] if len(sequences) >= MIN_SEQUENCES_AS_SCENES else map(_split_scenes, sequences)
    )
    training: list[Sample] = []
    held_out: list[Sample] = []
    for scenes in groups:
        random.Random(0).shuffle(scenes)  # not the run's seed, so that runs can be compared
        count = min(math.ceil(HELD_OUT_FRACTION * len(scenes)), len(scenes) - 1)
        held_out += [sample for scene in scenes[:count] for sample in scene]
        training += [sample for scene in scenes[count:] for sample in scene]
    return training, held_out


def select_evenly(samples: list[Sample], limit: int) -> list[Sample]:
    """Return at most `limit` samples: equally many of each sequence, evenly spaced in it."""
    sequences = _group_samples(samples, lambda sample: sample.sequence)
    count = math.ceil(limit / max(len(sequences), 1))
    return _select_spaced(
        [sample for group in sequences for sample in _select_spaced(group, count)], limit
    )


def count_by_sequence(samples: Iterable[Sample]) -> dict[str, int]:
    return dict(Counter(sample.sequence for sample in samples))


def _select_spaced(samples: list[Sample], limit: int) -> list[Sample]:
    return [samples[int(n)] for n in np.linspace(0, len(samples) - 1, min(limit, len(samples)))]


def _split_scenes(sequence: list[Sample]) -> list[list[Sample]]:
    """Names that differ only in a trailing number are one scene; otherwise, segments are."""
    by_prefix = _group_samples(sequence, lambda sample: sample.name.rstrip("0123456789"))
    if 3 <= len(by_prefix) <= len(sequence) / 3:
        return by_prefix
    length = math.ceil(len(sequence) / SEGMENT_COUNT)
    return [sequence[start : start + length] for start in range(0, len(sequence), length)]


def _group_samples(samples: list[Sample], key: Callable[[Sample], str]) -> list[list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[key(sample)].append(sample)
    return list(groups.values())


@lru_cache(maxsize=8)
def _get_working_frame(calibration: Calibration) -> WorkingFrame:
    return WorkingFrame(calibration, margin=0)


def _stack_pair(pair: Pair, calibration: Calibration | None) -> Image:
    sizes = pair.visible.size, pair.thermal.size
    frame = _get_working_frame(resolve_calibration(calibration, sizes))
    color = np.atleast_3d(pair.visible.image)
    planes = [frame.warp_visible(color[..., index % color.shape[2]]) for index in range(3)]
    return np.dstack(
        [to_uint8(np.dstack(planes)), to_uint8(frame.warp_thermal(pair.thermal.image))]
    )
