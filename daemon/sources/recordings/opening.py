"""Opening whatever a user names as a recording."""

import logging
from pathlib import Path

from crossband.daemon.sources.recordings import layouts
from crossband.daemon.sources.recordings.bags import list_bag_files, open_bag
from crossband.daemon.sources.recordings.base import Playback, Recording
from crossband.daemon.sources.recordings.image_files import ImageRecording
from crossband.daemon.sources.recordings.images import is_flir_jpeg
from crossband.daemon.sources.recordings.layouts import ImageSequence, VideoSequence
from crossband.daemon.sources.recordings.stacks import is_frame_sequence
from crossband.errors import CrossbandError
from crossband.frames import MODALITIES, Modality

log = logging.getLogger(__name__)

Location = str | Path | None

_METADATA_NAMES = ("metadata.yaml", layouts.MANIFEST_NAME, layouts.ADAS_MAP_NAME)


def open_recording(
    path: Location = None,
    visible: Location = None,
    thermal: Location = None,
    playback: Playback = Playback(),  # noqa: B008 (frozen)
) -> Recording:
    """Opens a recording of both cameras, or else each camera's own.

    Args:
        path: A directory, a ROS bag or a FLIR radiometric JPEG.
        visible: Without `path`, a video, an image stack, a directory or an image; else a bag topic.
        thermal: Likewise.
        playback: How to pair and decode the frames.

    Raises:
        CrossbandError: The input is missing or ambiguous, or holds no pair.
    """
    if path is not None and list_bag_files(bag := _resolve_location(path)):
        return open_bag(bag, str(visible or ""), str(thermal or ""), playback)
    if path is not None and visible is None and thermal is None:
        return _open_path(_resolve_location(path), playback)
    if path is None and visible is not None and thermal is not None:
        return _open_cameras(_resolve_location(visible), _resolve_location(thermal), playback)
    raise CrossbandError("name either a recording's directory, or both --visible and --thermal")


def is_recording_file(directory: Path, file: Path) -> bool:
    """Whether opening `directory`, for both cameras or for one, would read `file`. Never raises."""
    was_disabled, layouts.log.disabled = layouts.log.disabled, True  # opening it logs them again
    try:
        paths = list_bag_files(directory) or [
            path for sequence in layouts.find_sequences(directory) for path in sequence.list_paths()
        ]
        if any(path.name == file.name and path.samefile(file) for path in paths):
            return True
    except (CrossbandError, OSError):
        paths = []
    finally:
        layouts.log.disabled = was_disabled
    is_frame_of_one_camera = not paths and file.name.lower().endswith(layouts.IMAGE_SUFFIXES)
    return is_frame_of_one_camera or file.name in _METADATA_NAMES


def _resolve_location(location: str | Path) -> Path:
    path = Path(location).expanduser()
    if "://" in str(location) or (str(location).isdecimal() and not path.exists()):
        raise CrossbandError("a camera or a stream is not a recording: use `crossband run`")
    if not path.exists():
        raise CrossbandError(f"no such file or directory: {location}")
    return path


def _open_path(root: Path, playback: Playback) -> Recording:
    if root.is_file() and is_flir_jpeg(root):
        return _open_image_pair(root, root, playback)
    if not root.is_dir():
        raise CrossbandError(
            f"{root} holds one camera at most: name a directory with both, or use --visible and "
            "--thermal (settings go in --config)"
        )
    sequences = list(layouts.find_sequences(root))
    if not sequences:
        raise CrossbandError(
            f"found no visible and thermal images or videos under {root}: expected names such as "
            "visible/ and thermal/; otherwise use --visible and --thermal"
        )
    images = [sequence for sequence in sequences if isinstance(sequence, ImageSequence)]
    videos = [sequence for sequence in sequences if isinstance(sequence, VideoSequence)]
    if images and videos:
        raise CrossbandError(
            f"{root} is ambiguous: it holds both images ({images[0].visible_directory}) and videos "
            f"({videos[0].visible}); name one of them"
        )
    return _open_videos(videos, playback) if videos else _open_images(images, playback, str(root))


def _open_cameras(visible: Path, thermal: Path, playback: Playback) -> Recording:
    visible_kind, thermal_kind = (
        _classify_path(visible, "visible"),
        _classify_path(thermal, "thermal"),
    )
    if visible.samefile(thermal) and not is_flir_jpeg(visible):
        log.warning("--visible and --thermal are the same recording")
    if {visible_kind, thermal_kind} <= {"a video", "a stack of pages"}:
        return _open_videos([VideoSequence("", visible, thermal)], playback)
    if visible_kind != thermal_kind:
        raise CrossbandError(
            f"--visible is {visible_kind} and --thermal is {thermal_kind}: they must be of one kind"
        )
    if visible_kind == "an image":
        return _open_image_pair(visible, thermal, playback)
    sequences = list(layouts.pair_directories(visible, thermal))
    return _open_images(sequences, playback, f"{visible} and {thermal}")


def _classify_path(path: Path, modality: Modality) -> str:
    if path.is_dir():
        return "a directory"
    if not path.is_file():
        raise CrossbandError(f"{path} is a device, not a recording: use `crossband run`")
    if is_frame_sequence(path, modality):
        return "a stack of pages"
    return "an image" if path.name.lower().endswith(layouts.IMAGE_SUFFIXES) else "a video"


def _open_image_pair(visible: Path, thermal: Path, playback: Playback) -> Recording:
    sequence = ImageSequence(
        "", visible.parent, [visible.name], thermal.parent, [thermal.name], True
    )
    return ImageRecording([sequence], playback)


def _open_images(sequences: list[ImageSequence], playback: Playback, location: str) -> Recording:
    recording = ImageRecording(sequences, playback)
    if not recording.entries:
        visible_count, thermal_count = map(recording.counter.get_read_count, MODALITIES)
        raise CrossbandError(
            f"no pairs in {location}: of {visible_count} visible and {thermal_count} thermal "
            "images, none share a name, a frame number or a time"
        )
    return recording


def _open_videos(sequences: list[VideoSequence], playback: Playback) -> Recording:
    # Imported here, as images need no PyAV.
    from crossband.daemon.sources.recordings.video_files import VideoRecording

    return VideoRecording(sequences, playback)
