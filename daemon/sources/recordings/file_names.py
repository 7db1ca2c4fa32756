"""Ordering and pairing two cameras' image files by their names."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from datetime import datetime, timezone
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from crossband.daemon.sources.pairing import compute_tolerance_ns, pair_by_time
from crossband.daemon.sources.recordings.base import NOMINAL_RATE
from crossband.errors import CrossbandError
from crossband.frames import SECOND, Clock, Modality

log = logging.getLogger(__name__)

CAMERA_NAMES: dict[str, Modality] = {
    **dict.fromkeys(("visible", "vis", "vi", "rgb", "color", "colour"), "visible"),
    **dict.fromkeys(("thermal", "lwir", "infrared", "ir", "tir", "nir"), "thermal"),
    **dict.fromkeys(("thermal_8_bit", "thermal_16_bit"), "thermal"),
}
# An optional time, the shot counter, the lens, and an optional waypoint name.
DJI_NAME = re.compile(r"(dji_(?:\d{14}_)?(\d{4}))_([vwzts])(?:[_.].*)?", re.IGNORECASE)
ADAS_NAME = re.compile(r"video-([^-]+)-frame-(\d+)-.*")  # the clip's id and the frame number

_KAIST_RATE = 20  # frames a second
_MAX_SHOT_SKEW_NS = 3 * SECOND  # between names that have the same shot counter

_WORD = re.compile(r"[a-z]+")
_DIGITS = re.compile(r"(\d+)", re.ASCII)
_KAIST_NAME = re.compile(r"i\d{5}")
_RECORDED_NAME = re.compile(r"(\d{1,19})_(-?\d{1,19})ns")  # from `crossband record`
_SUBSECOND = r"(?:(?P<separator>[-._]?)(?P<digits>\d{1,9}))?(?!\d)"
_EPOCH_TIME = re.compile(rf"(?<!\d)(?P<seconds>[12]\d{{9}}){_SUBSECOND}", re.ASCII)
_DATE_TIME = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)"
    rf"[ _t-]?(\d\d)[-:._]?(\d\d)[-:._]?(\d\d){_SUBSECOND}",
    re.ASCII,
)
_RELATIVE_TIME = re.compile(r"\D*(\d{1,9})(?:\.(\d{1,18}))?\D*", re.ASCII)


class ImageFile(NamedTuple):
    name: str
    number: int
    time_ns: int
    shot: int | None = None  # a counter that follows the time in the name


class Listing(NamedTuple):
    """One camera's files in one sequence, in time order."""

    files: list[ImageFile]
    clock: Clock

    @property
    def interval_ns(self) -> float:
        if self.clock == "nominal":  # a subsampled copy must not pair a frame with its neighbor
            return SECOND / NOMINAL_RATE * 1.5
        return median([b.time_ns - a.time_ns for a, b in pairwise(self.files)] or [SECOND])


class _NameTime(NamedTuple):
    seconds: int
    separator: str
    digits: str  # a decimal fraction, an unpadded count of ms, us or ns, or a counter


FilePairs = list[tuple[ImageFile, ImageFile]]


def get_stem(name: str) -> str:
    return name.rpartition(".")[0]


def find_modalities(name: str) -> set[Modality]:
    """Returns the cameras that the words of a file name refer to."""
    words = _WORD.findall(_normalize_stem(name))
    return {CAMERA_NAMES[word] for word in words if word in CAMERA_NAMES}


def remove_modality(name: str) -> str:
    """Returns a file's stem without the word that names its camera."""
    stem = _WORD.sub(lambda word: "" if word[0] in CAMERA_NAMES else word[0], _normalize_stem(name))
    return stem.strip("_-. ")


def make_natural_key(text: str) -> list[str | int]:
    """Returns a sort key that puts 2 before 10, and ignores case."""
    parts: list = _DIGITS.split(text.lower())
    parts[1::2] = map(int, parts[1::2])
    return parts


def split_strays(names: list[str]) -> tuple[list[str], list[str]]:
    """Separates a series of names from the few that do not follow its pattern."""
    patterns = ["time" if _parse_time(name) else _get_pattern(name) for name in names]
    ((main_pattern, count),) = Counter(patterns).most_common(1)
    if count < 2 or len(names) - count > min(count - 1, max(3, count // 50)):
        return names, []
    series: dict[bool, list[str]] = {True: [], False: []}
    for name, pattern in zip(names, patterns, strict=True):
        series[pattern == main_pattern].append(name)
    return series[True], series[False]


def list_files(names: list[str]) -> Listing:
    """Gives each file the frame number and the time that its name implies."""
    names = sorted(names, key=lambda name: (make_natural_key(_normalize_stem(name)), name))
    return (
        _list_recorded_files(names)
        or _list_timed_files(names)
        or _list_relative_times(names)
        or _list_numbered_files(names)
    )


def pair_files(visible: Listing, thermal: Listing, location: str) -> FilePairs:
    """Pairs by name, else by the counters, times or numbers in the names, else by position."""
    min_count = min(len(visible.files), len(thermal.files))
    pairs = pair_by_name(visible.files, thermal.files, location)
    if len(pairs) == min_count:
        return pairs
    if len(by_shot := _pair_by_shot(visible, thermal)) > min_count / 2:
        return by_shot
    if visible.clock == thermal.clock != "nominal":
        tolerance_ns = compute_tolerance_ns(visible.interval_ns, thermal.interval_ns)
        return list(pair_by_time(visible.files, thermal.files, tolerance_ns))
    if _has_unique_numbers(visible) and _has_unique_numbers(thermal):
        by_number = _pair_by_key(visible.files, thermal.files, _get_numbers, location)
        # Two independent counters may share a few numbers by chance.
        if len(by_number) > max(len(pairs), min_count / 2):
            return by_number
    patterns = [{_get_pattern(file.name) for file in side.files} for side in (visible, thermal)]
    if pairs or patterns[0] == patterns[1]:
        return pairs
    if len(visible.files) != len(thermal.files):
        raise CrossbandError(
            f"cannot pair the {len(visible.files)} visible and {len(thermal.files)} thermal images "
            f"in {location}: their names share no stem, frame number or time, and the counts differ"
        )
    log.warning("the names in %s have nothing in common, so images are paired in order", location)
    return [_synchronize_files(*files) for files in zip(visible.files, thermal.files, strict=True)]


def pair_by_name(visible: list[ImageFile], thermal: list[ImageFile], location: str) -> FilePairs:
    has_modality = any(find_modalities(file.name) for file in visible[:1] + thermal[:1])
    return _pair_by_key(
        visible, thermal, remove_modality if has_modality else _normalize_stem, location
    )


def _list_recorded_files(names: list[str]) -> Listing | None:
    files = []
    for name in names:
        if not (found := _RECORDED_NAME.fullmatch(get_stem(name))):
            return None
        files.append(ImageFile(name, int(found[1]), int(found[2])))
    files.sort(key=lambda file: file.time_ns)
    return Listing(files, "unix" if files[0].time_ns > 10**18 else "recording")


def _list_timed_files(names: list[str]) -> Listing | None:
    """For names such as 1696588577.250.png, 1696588577_5000000.png and 20231006_103617_2.png."""
    times = [time for name in names if (time := _parse_time(name))]
    if len(times) < len(names):
        return None
    shots: list[int | None] = [None] * len(names)
    if DJI_NAME.fullmatch(names[0]) or _has_counters(times):
        shots = [int(time.digits or 0) for time in times]
        counts = Counter(time.seconds for time in times)
        if len(counts) == 1 and len(names) > 2:  # the time is that of the session's start
            return None
        step_ns, indices = SECOND // max(counts.values()), Counter[int]()
        fractions_ns = []
        for time in times:  # the shots of each second are spread over it
            fractions_ns.append(indices[time.seconds] * step_ns)
            indices[time.seconds] += 1
    else:
        width = _infer_integer_width(times)
        fractions_ns = [int(time.digits.zfill(width).ljust(9, "0")) for time in times]
    files = [
        ImageFile(name, 0, time.seconds * SECOND + fraction_ns, shot)
        for name, time, fraction_ns, shot in zip(names, times, fractions_ns, shots, strict=True)
    ]
    return Listing(_number_by_time(files), "unix")


def _has_counters(times: list[_NameTime]) -> bool:
    """Whether the digits after the seconds mostly count up by one, as no fraction would."""
    if len(times) < 2 or not all(time.digits and time.separator for time in times):
        return False
    steps = [int(b.digits) - int(a.digits) for a, b in pairwise(times)]
    is_tenths = times[0].separator == "." and all(len(time.digits) == 1 for time in times)
    return steps.count(1) >= len(steps) / 2 and not is_tenths


def _infer_integer_width(times: list[_NameTime]) -> int:
    """Returns 3, 6 or 9 if the digits are an unpadded count of ms, us or ns; 0 for a fraction."""
    fields = [time.digits for time in times if time.digits.strip("0")]
    widths = set(map(len, fields))
    if len(widths) < 2 or any(field.startswith("0") for field in fields):
        return 0
    # A float is printed without trailing zeros, and a Unix time with at most 7 decimals.
    is_float = max(widths) <= 7 and not any(field.endswith("0") for field in fields)
    return 0 if is_float and times[0].separator == "." else -(-max(widths) // 3) * 3


def _list_relative_times(names: list[str]) -> Listing | None:
    """For names such as 0.png, 0.05.png and 0.1.png."""
    times = []
    for name in names:
        if not (found := _RELATIVE_TIME.fullmatch(get_stem(name))):
            return None
        times.append(_NameTime(int(found[1]), ".", (found[2] or "")[:9]))
    is_numbered = _has_counters(times) or _infer_integer_width(times) in (3, 6)  # 1.9, 1.10
    if is_numbered or not any(time.digits for time in times):
        return None
    files = [
        ImageFile(name, 0, time.seconds * SECOND + int(time.digits.ljust(9, "0")))
        for name, time in zip(names, times, strict=True)
    ]
    return Listing(_number_by_time(files), "recording")


def _list_numbered_files(names: list[str]) -> Listing:
    numbers = [found[0] for found in map(_get_numbers, names) if len(found) == 1]
    if len(numbers) < len(names) or any(not a < b < 2**31 for a, b in pairwise([-1, *numbers])):
        numbers = list(range(len(names)))
    rate = _KAIST_RATE if _KAIST_NAME.fullmatch(_normalize_stem(names[0])) else NOMINAL_RATE
    files = [
        ImageFile(name, number, number * SECOND // rate)
        for name, number in zip(names, numbers, strict=True)
    ]
    return Listing(files, "nominal")


def _number_by_time(files: list[ImageFile]) -> list[ImageFile]:
    ordered = sorted(files, key=lambda file: file.time_ns)
    return [file._replace(number=index) for index, file in enumerate(ordered)]


def _pair_by_shot(visible: Listing, thermal: Listing) -> FilePairs:
    """A counter is exact where the seconds may tick between two files, but it can restart."""
    by_shot = defaultdict(list)
    for file in thermal.files:
        by_shot[file.shot].append(file)
    if None in by_shot or any(
        b.time_ns - a.time_ns <= 2 * _MAX_SHOT_SKEW_NS
        for files in by_shot.values()
        for a, b in pairwise(files)
    ):
        return []  # no counter, or one that restarts each second
    return [
        _synchronize_files(file, partner)
        for file in visible.files
        for partner in by_shot.get(file.shot, ())
        if abs(partner.time_ns - file.time_ns) <= _MAX_SHOT_SKEW_NS
    ]


def _pair_by_key(
    visible: list[ImageFile],
    thermal: list[ImageFile],
    get_key: Callable[[str], Hashable],
    location: str,
) -> FilePairs:
    def index_files(files: list[ImageFile]) -> dict[Hashable, ImageFile]:
        index: dict[Hashable, ImageFile] = {}
        for file in files:
            if (other := index.setdefault(get_key(file.name), file)) is not file:
                raise CrossbandError(
                    f"{location} is ambiguous: {other.name} and {file.name} name the same frame"
                )
        return index

    first, second = index_files(visible), index_files(thermal)
    return [_synchronize_files(file, second[key]) for key, file in first.items() if key in second]


def _synchronize_files(visible: ImageFile, thermal: ImageFile) -> tuple[ImageFile, ImageFile]:
    """Inferred times depend on each camera's own listing, so both get the visible one."""
    return visible, thermal._replace(time_ns=visible.time_ns)


def _normalize_stem(name: str) -> str:
    """Returns the stem in lower case, without the parts that do not identify a frame."""
    if found := DJI_NAME.fullmatch(name):
        return found[1].lower()
    if found := ADAS_NAME.fullmatch(name):
        return found[2]
    return get_stem(name).lower()


def _get_numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, _DIGITS.findall(_normalize_stem(name))))


def _has_unique_numbers(listing: Listing) -> bool:
    return len({_get_numbers(file.name) for file in listing.files}) == len(listing.files)


def _get_pattern(name: str) -> str:
    return re.sub(r"\d+(\.\d+)?", "#", _normalize_stem(name))


def _parse_time(name: str) -> _NameTime | None:
    stem = _normalize_stem(name)
    if found := _DATE_TIME.search(stem):
        year, month, day, hour, minute, second = map(int, found.groups()[:6])
        try:
            date = datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc)
        except ValueError:
            return None
        return _NameTime(int(date.timestamp()), found["separator"] or "", found["digits"] or "")
    if found := _EPOCH_TIME.search(stem):
        return _NameTime(int(found["seconds"]), found["separator"] or "", found["digits"] or "")
    return None
