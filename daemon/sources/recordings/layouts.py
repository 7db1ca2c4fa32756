"""Finding both cameras' files in the directory layouts of data sets and cameras."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from crossband.daemon.sources.recordings.file_names import (
    ADAS_NAME,
    CAMERA_NAMES,
    DJI_NAME,
    find_modalities,
    make_natural_key,
    remove_modality,
)
from crossband.daemon.sources.recordings.images import is_flir_jpeg
from crossband.daemon.sources.recordings.stacks import is_frame_sequence
from crossband.documents import decode_text
from crossband.errors import CrossbandError
from crossband.frames import MODALITIES, Modality

log = logging.getLogger(__name__)

MANIFEST_NAME, RECORDING_VERSION = "crossband-recording.json", 1  # written by `crossband record`
ADAS_MAP_NAME = "rgb_to_thermal_vid_map.json"

TABLE_SUFFIXES = (".npy", ".csv")
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".pgm", ".ppm", ".webp"),
    *TABLE_SUFFIXES,
)
VIDEO_SUFFIXES = (".mp4", ".mkv", ".avi", ".mov", ".m4v", ".webm", ".ts", ".mpg", ".nut", ".wmv")

_ADAS_DIRECTORIES = "video_rgb_test/data", "video_thermal_test/data"
_DJI_VISIBLE_LENSES = "vwz"  # by preference: the only one, wide, zoom
_FLIR_SAMPLE_COUNT = 32  # JPEG files that are inspected before a directory is ruled out


class ImageSequence(NamedTuple):
    """The names of each camera's images in one clip; either list may be empty."""

    name: str
    visible_directory: Path
    visible_names: list[str]
    thermal_directory: Path
    thermal_names: list[str]
    is_paired: bool = False  # the two lists correspond by index

    def list_paths(self) -> list[Path]:
        visible = [self.visible_directory / name for name in self.visible_names]
        return visible + [self.thermal_directory / name for name in self.thermal_names]


class VideoSequence(NamedTuple):
    """Each camera's video or image stack."""

    name: str
    visible: Path
    thermal: Path

    def list_paths(self) -> list[Path]:
        return [self.visible, self.thermal]


class _DirectoryContent(NamedTuple):
    directories: list[str]
    images: list[str]
    videos: list[str]


def find_sequences(
    root: Path, name: str = "", ancestors: frozenset[Path] = frozenset()
) -> Iterator[ImageSequence | VideoSequence]:
    """Yields every clip under `root` that has both cameras, in natural order."""
    if (resolved := root.resolve()) in ancestors:  # a symbolic link cycle
        return
    if (root / ADAS_MAP_NAME).is_file() and all((root / d).is_dir() for d in _ADAS_DIRECTORIES):
        yield from pair_directories(root / _ADAS_DIRECTORIES[0], root / _ADAS_DIRECTORIES[1], name)
        return
    content = _scan_directory(root)
    if cameras := _find_camera_directories(root, content.directories):
        yield from pair_directories(root / cameras[0], root / cameras[1], name)
    else:
        yield from _pair_within_directory(root, content, name)
    for directory in content.directories:
        if not (cameras and directory.lower() in CAMERA_NAMES):
            yield from find_sequences(
                root / directory, _join_names(name, directory), ancestors | {resolved}
            )


def pair_directories(visible: Path, thermal: Path, name: str = "") -> Iterator[ImageSequence]:
    """Yields the images of two directories, and of the subdirectories that they have in common."""
    _check_version(visible.parent / MANIFEST_NAME)
    first, second = _scan_directory(visible), _scan_directory(thermal)
    visible_names = _select_frames(first.images, "visible")
    thermal_names = _select_frames(second.images, "thermal")
    if visible_names and (partners := _read_adas_map(visible, visible_names)):
        yield from _pair_by_map(visible, visible_names, thermal, thermal_names, partners, name)
    elif visible_names or thermal_names:
        yield ImageSequence(name, visible, visible_names, thermal, thermal_names)
    subdirectories = {directory.lower(): directory for directory in second.directories}
    for directory in first.directories:
        if partner := subdirectories.pop(directory.lower(), None):
            yield from pair_directories(
                visible / directory, thermal / partner, _join_names(name, directory)
            )
        else:
            log.warning("skipping %s, which the thermal camera lacks", visible / directory)
    for directory in subdirectories.values():
        log.warning("skipping %s, which the visible camera lacks", thermal / directory)


def _check_version(manifest: Path) -> None:
    try:
        is_newer = json.loads(manifest.read_bytes())["version"] > RECORDING_VERSION
    except (OSError, ValueError, KeyError, TypeError):  # absent, or truncated by a full disk
        return
    if is_newer:
        raise CrossbandError(f"{manifest.parent} is from a newer release: upgrade crossband")


def _scan_directory(directory: Path) -> _DirectoryContent:
    content = _DirectoryContent([], [], [])
    with os.scandir(directory) as entries:
        for entry in entries:
            name = entry.name.lower()
            if name.startswith((".", "__macosx", "@eadir")):  # metadata of macOS and NAS devices
                continue
            if entry.is_dir():
                content.directories.append(entry.name)
            elif name.endswith(IMAGE_SUFFIXES):
                content.images.append(entry.name)
            elif name.endswith(VIDEO_SUFFIXES):
                content.videos.append(entry.name)
    content.directories.sort(key=make_natural_key)
    return content


def _find_camera_directories(root: Path, directories: list[str]) -> tuple[str, str] | None:
    if "thermal_8_bit" in map(str.lower, directories):  # FLIR ADAS has each frame at both depths
        directories = [name for name in directories if name.lower() != "thermal_16_bit"]
    visible, thermal = (
        [name for name in directories if CAMERA_NAMES.get(name.lower()) == modality]
        for modality in MODALITIES
    )
    return _get_unique_pair(root, visible, thermal) if visible and thermal else None


def _get_unique_pair(root: Path, visible: list[str], thermal: list[str]) -> tuple[str, str]:
    for modality, names in zip(MODALITIES, (visible, thermal), strict=True):
        if len(names) > 1:
            raise CrossbandError(
                f"{root} is ambiguous: {' and '.join(sorted(names))} could each be the {modality} "
                "camera; choose with --visible and --thermal"
            )
    return visible[0], thermal[0]


def _select_frames(names: list[str], modality: Modality) -> list[str]:
    """Drops the files that accompany a camera's frames: labels, and DJI's other lenses."""
    lenses = {name: found[3].lower() for name in names if (found := DJI_NAME.fullmatch(name))}
    available = set(lenses.values())
    preferred = "t" if modality == "thermal" else _DJI_VISIBLE_LENSES
    lens = next((letter for letter in preferred if letter in available), None)
    names = [name for name in names if lenses.get(name, lens) == lens]
    by_kind: dict[str, list[str]] = {"": [], ".npy": [], ".csv": []}
    for name in names:
        suffix = name[-4:].lower()
        by_kind[suffix if suffix in TABLE_SUFFIXES else ""].append(name)
    if modality == "visible":
        return by_kind[""] or by_kind[".npy"]
    return max(by_kind.values(), key=len)


def _select_by_name(names: list[str], modality: Modality) -> list[str]:
    """Selects the files that name their camera, such as 0000_rgb.tiff or DJI_0001_T.JPG."""
    named = [
        name for name in names if DJI_NAME.fullmatch(name) or find_modalities(name) == {modality}
    ]
    return _select_frames(named, modality)


def _pair_within_directory(
    root: Path, content: _DirectoryContent, name: str
) -> Iterator[ImageSequence | VideoSequence]:
    images, videos = [], []
    for modality in MODALITIES:
        names = _select_by_name(content.images, modality)
        are_stacks = bool(names) and is_frame_sequence(root / names[0], modality)
        images.append([] if are_stacks else names)
        videos.append(_select_by_name(content.videos, modality) + (names if are_stacks else []))
    if all(images):
        yield ImageSequence(name, root, images[0], root, images[1])
        if videos[1] and DJI_NAME.fullmatch(videos[1][0]):  # a memory card holds both
            log.warning("skipping the videos in %s: name two with --visible and --thermal", root)
            return
    elif flir_names := _find_flir_jpegs(root, content.images):
        yield ImageSequence(name, root, flir_names, root, flir_names, is_paired=True)
    clips: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for index, names in enumerate(videos):
        for video in names:
            found = DJI_NAME.fullmatch(video)
            clips[found[2] if found else remove_modality(video)][index].append(video)
    for clip in sorted(clips, key=make_natural_key):
        if all(clips[clip]):
            visible, thermal = _get_unique_pair(root, *clips[clip])
            yield VideoSequence(_join_names(name, clip), root / visible, root / thermal)


def _find_flir_jpegs(directory: Path, names: list[str]) -> list[str]:
    jpegs = sorted(name for name in names if name.lower().endswith((".jpg", ".jpeg")))
    step = len(jpegs) // _FLIR_SAMPLE_COUNT | 1  # odd, as photos and thermograms may alternate
    if not any(is_flir_jpeg(directory / name) for name in jpegs[::step]):
        return []
    return [name for name in jpegs if is_flir_jpeg(directory / name)]


def _read_adas_map(directory: Path, visible_names: list[str]) -> dict[str, str]:
    """Returns FLIR ADAS 2's thermal name for each visible name, if a map above has any of them."""
    paths = [parent / ADAS_MAP_NAME for parent in directory.absolute().parents[:2]]
    for path in filter(Path.is_file, paths):
        try:
            partners = TypeAdapter(dict[str, str]).validate_json(decode_text(path.read_bytes()))
        except ValidationError:
            raise CrossbandError(
                f"{path} is not a JSON map from file names to file names"
            ) from None
        if not partners.keys().isdisjoint(visible_names):
            return partners
    return {}


def _pair_by_map(
    visible: Path,
    visible_names: list[str],
    thermal: Path,
    thermal_names: list[str],
    partners: dict[str, str],
    name: str,
) -> Iterator[ImageSequence]:
    clips, unpaired_visible, unpaired_thermal = defaultdict(list), [], set(thermal_names)
    for visible_name in visible_names:
        if partners.get(visible_name) in unpaired_thermal:
            unpaired_thermal.remove(partners[visible_name])
            found = ADAS_NAME.fullmatch(visible_name)
            clips[found[1] if found else ""].append(visible_name)
        else:
            unpaired_visible.append(visible_name)
    for clip in sorted(clips, key=make_natural_key):
        mapped_names = [partners[visible_name] for visible_name in clips[clip]]
        yield ImageSequence(
            _join_names(name, clip), visible, clips[clip], thermal, mapped_names, True
        )
    yield ImageSequence(name, visible, unpaired_visible, thermal, [])  # only counted
    yield ImageSequence(name, visible, [], thermal, list(unpaired_thermal))


def _join_names(name: str, part: str) -> str:
    return f"{name}/{part}".strip("/")
