"""The files of `--output` and `--render`."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from shutil import rmtree

from crossband.daemon.independent_pairs import IndependentPairsError
from crossband.daemon.outputs.base import EncodedOutput, Output
from crossband.daemon.settings import DaemonSettings, ReplaySettings
from crossband.destinations import check_output_path, stage_outputs
from crossband.errors import CrossbandError
from crossband.frames import Pair
from crossband.match_logs import encode_json_line
from crossband.wire import MatchMessage, StatusMessage

_VIDEO_SUFFIXES = ".mp4", ".mkv", ".mov"


def check_output_files(settings: DaemonSettings) -> list[Path]:
    """Returns the outputs that are regular files, if all can be written."""
    log_path, video_path = settings.output, getattr(settings, "render", None)
    if video_path and video_path.suffix.lower() not in _VIDEO_SUFFIXES:
        suffixes = ", ".join(_VIDEO_SUFFIXES)
        raise CrossbandError(f"--render must end in one of {suffixes}, not {video_path}")
    if log_path and log_path.suffix.lower() in _VIDEO_SUFFIXES:
        raise CrossbandError(f"--output takes .jsonl or .mcap; for {log_path}, use replay --render")
    if str(log_path) == "-":
        raise CrossbandError("for standard output, give --output /dev/stdout")
    paths = [path for path in (log_path, video_path) if path and not _is_stream(path)]
    for path in paths:
        check_output_path(path, settings.overwrite)
    if log_path and log_path.suffix.lower() == ".mcap":
        import_module("crossband.ros.mcap_logs")  # fails without the `ros` extra
    return paths


@contextmanager
def open_output_files(
    settings: DaemonSettings, get_status: Callable[[], StatusMessage]
) -> Iterator[list[Output]]:
    """Nothing is replaced before the first pair; by a replay, before the last."""
    is_replay, paths = isinstance(settings, ReplaySettings), check_output_files(settings)
    log_path, video_path = settings.output, getattr(settings, "render", None)
    with ExitStack() as stack:
        actual = stack.enter_context(protect_old_outputs(paths)) if is_replay else paths
        actual_paths = dict(zip(paths, actual, strict=True))
        outputs: list[Output] = []
        if log_path:
            log = MatchLog(actual_paths.get(log_path, log_path), settings)
            outputs.append(stack.enter_context(closing(log)))
        if video_path:
            from crossband.daemon.outputs.rendering import Rendering

            path = actual_paths.get(video_path, video_path)
            video = Rendering(path, get_status, settings.threads)
            outputs.append(stack.enter_context(closing(video)))
        yield outputs


@contextmanager
def protect_old_outputs(paths: list[Path]) -> Iterator[list[Path]]:
    """Gives the paths to write a recording's results at.

    Existing outputs are replaced only by complete ones. New outputs are written in place, so that
    they can be read meanwhile, and keep the pairs before a failure; the error says which applies.
    """
    names = " and ".join(map(str, paths))
    is_replacing = any(path.exists() for path in paths)
    try:
        with ExitStack() as stack:
            yield stack.enter_context(stage_outputs(*paths)) if is_replacing else paths
    except CrossbandError as error:
        written = [] if is_replacing else [path for path in paths if path.exists()]
        if isinstance(error, IndependentPairsError):
            for path in written:
                rmtree(path) if path.is_dir() else path.unlink()
        elif is_replacing or written:
            outcome = "kept the old" if is_replacing else "incomplete output in"
            error.args = (f"{error}; {outcome} {names}",)
        raise


class MatchLog:
    """`--output`: JSON Lines or MCAP, with the frames and the registration if requested."""

    def __init__(self, path: Path, settings: DaemonSettings) -> None:
        self.needs_registration = settings.output_registration
        self._with_frames = settings.output_frames
        self._file: JsonLinesFile | EncodedOutput
        if path.suffix.lower() == ".mcap":
            from crossband.daemon.outputs.mcap_output import McapFile

            self._file = McapFile(path)
        else:
            self._file = JsonLinesFile(path)
        self.close = self._file.close

    def write(self, message: MatchMessage, pair: Pair) -> None:
        if message.registration is not None and not self.needs_registration:
            message = replace(message, registration=None)
        if self._with_frames:
            images = pair.visible.image, pair.thermal.image
            message = replace(message, visible_image=images[0], thermal_image=images[1])
        self._file.write(message, pair)


class JsonLinesFile:
    """One line a pair. The file holds complete lines whenever, and however, the daemon stops."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_new = path, not path.exists()
        self._size = 0
        try:
            # An old file is truncated only once there is a line to replace its content.
            self._file = path.open("xb" if self._is_new else "ab", buffering=0)
        except OSError as error:
            raise CrossbandError(f"cannot write {path}: {error.strerror}") from None
        self._can_truncate = not _is_stream(path)

    def write(self, message: MatchMessage, pair: Pair) -> None:
        line = encode_json_line(message)
        try:
            if not self._size:
                self._truncate_to_last_line()
            offset = 0
            while offset < len(line):
                offset += self._file.write(line[offset:])
        except OSError as error:
            self._truncate_to_last_line()
            raise CrossbandError(f"cannot write {self._path}: {error.strerror}") from None
        self._size += len(line)

    def close(self) -> None:
        self._file.close()
        if self._is_new and not self._size:
            self._path.unlink(missing_ok=True)

    def _truncate_to_last_line(self) -> None:
        if self._can_truncate:
            self._file.truncate(self._size)


def _is_stream(path: Path) -> bool:
    """A pipe or a device; or /dev/stdout and the like, even if redirected to a file."""
    is_descriptor = Path(os.path.abspath(path)).parent in (Path("/dev"), Path("/dev/fd"))  # noqa: PTH100
    return path.is_char_device() or path.is_fifo() or (is_descriptor and path.is_file())
