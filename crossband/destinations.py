"""Output paths: checked before any work, and replaced together or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp

from crossband.errors import CrossbandError


def check_output_path(
    path: Path, overwrite: bool, advice: str = "pass --overwrite to replace it"
) -> None:
    """Rejects a path at which no file can be created, or whose file must be kept."""
    if path.is_file():
        if not overwrite:
            raise CrossbandError(f"{path} exists; {advice}")
    elif path.exists():
        raise CrossbandError(f"cannot write {path}: it is a directory or a device, not a file")
    else:
        try:
            TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise CrossbandError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def stage_outputs(*paths: Path) -> Iterator[list[Path]]:
    """Gives a temporary path of the same name for each output, to write a file or directory at.

    When the block succeeds, those that were written replace their outputs together. When it
    raises, or one replacement fails, every output stays as it was. Errors name the outputs.
    """
    targets = [path.resolve() for path in paths]  # a symbolic link is written through
    with ExitStack() as cleanup:
        staged = []
        for path, target in zip(paths, targets, strict=True):
            try:
                directory = mkdtemp(prefix=".", suffix=".partial", dir=target.parent)
            except OSError as error:
                raise CrossbandError(f"cannot write {path}: {error.strerror}") from None
            cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
            staged.append(Path(directory, path.name))
        try:
            yield staged
            _replace_together(dict(zip(staged, targets, strict=True)))
        except (CrossbandError, OSError) as error:
            text = str(error)
            if isinstance(error, OSError) and error.strerror:
                text = f"{error.filename or ', '.join(map(str, paths))}: {error.strerror}"
            for temporary_path, path in zip(staged, paths, strict=True):
                text = text.replace(str(temporary_path), str(path))
            if text == str(error):
                raise
            raise CrossbandError(text) from None


def _replace_together(targets: dict[Path, Path]) -> None:
    targets = {source: target for source, target in targets.items() if source.exists()}
    for source, target in targets.items():
        if source.is_file():
            with source.open("rb") as file:
                os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, source)
    with ExitStack() as rollback:
        for index, (source, target) in enumerate(targets.items(), 1):
            # The last file needs no backup, so a single one is replaced in one step.
            if target.exists() and (index < len(targets) or target.is_dir()):
                backup = target.rename(source.with_name(f"~{source.name}"[:200]))
                rollback.callback(backup.replace, target)
            source.replace(target)
            rollback.callback(target.replace, source)
        rollback.pop_all()
