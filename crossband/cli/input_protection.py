"""Refuses, before any command runs, an output that would replace one of its inputs."""

import os
from pathlib import Path

from crossband.errors import CrossbandError
from crossband.settings import Settings


def check_outputs_are_not_inputs(settings: Settings) -> None:
    outputs = settings.list_output_paths()
    for index, output in enumerate(outputs):
        if os.path.realpath(output) in map(os.path.realpath, outputs[:index]):
            raise CrossbandError(f"cannot write {output}: two outputs name that same file")
        if not (output.is_file() or output.is_dir()):
            continue
        for label, path in settings.list_input_paths():
            if os.path.exists(path) and _holds_input(output, path):  # noqa: PTH110, never raises
                raise CrossbandError(
                    f"cannot write {output}: this command reads it, as {label} {path}; "
                    "choose another output"
                )


def _holds_input(output: Path, input_path: Path) -> bool:
    if output.samefile(input_path) or _is_inside(input_path, output):
        return True
    if not (input_path.is_dir() and _is_inside(output, input_path)):
        return False
    from crossband.daemon.sources.recordings.opening import is_recording_file

    file = next(filter(Path.is_file, [output] if output.is_file() else output.rglob("*")), None)
    return file is not None and (file.suffix == ".key" or is_recording_file(input_path, file))


def _is_inside(path: Path, directory: Path) -> bool:
    """With links followed or not, since a recording's subdirectories may be links."""
    parents = [*path.resolve().parents, *Path(os.path.abspath(path)).parents]  # noqa: PTH100
    return directory.is_dir() and any(map(directory.samefile, filter(Path.exists, parents)))
