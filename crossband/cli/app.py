"""The entry point: collects the commands, and reports user errors in one line."""

import os
import pkgutil
import re
import sys
from importlib import import_module
from typing import Annotated

import typer

from crossband.cli import commands
from crossband.cli.options import COMMANDS
from crossband.errors import CrossbandError
from crossband.limits import MAX_FRAME_PIXELS, MAX_FRAME_SIDE
from crossband.redaction import redact_secrets

# Set through the environment, so that no library has to be imported early.
_LIBRARY_DEFAULTS = {
    # OpenCV then rejects an oversized image from its header, without logging.
    "OPENCV_IO_MAX_IMAGE_PIXELS": MAX_FRAME_PIXELS,
    "OPENCV_IO_MAX_IMAGE_WIDTH": MAX_FRAME_SIDE,
    "OPENCV_IO_MAX_IMAGE_HEIGHT": MAX_FRAME_SIDE,
    "OPENCV_LOG_LEVEL": "SILENT",
    # Otherwise each OpenCV thread busy-waits after every call.
    "OPENCV_THREAD_POOL_ACTIVE_WAIT_WORKER": 0,
    "OPENCV_THREAD_POOL_ACTIVE_WAIT_MAIN": 0,
    "OPENBLAS_NUM_THREADS": 1,  # all NumPy matrix products here are small
}
# The messages of OpenCV, torch, oneDNN and CUDA, none of which raises MemoryError.
_OUT_OF_MEMORY = re.compile(
    "Insufficient memory|can't allocate memory|bad_alloc|create a primitive$|out of memory"
)

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for module in pkgutil.iter_modules(commands.__path__):
    import_module(f"{commands.__name__}.{module.name}")
for name, command in sorted(COMMANDS.items()):
    app.command(name, short_help=command.__doc__)(command)  # or the list would truncate it


def _print_version(requested: bool) -> None:
    if requested:
        from crossband import __version__

        print(f"crossband {__version__}")
        raise typer.Exit


@app.callback(help="Find the same points in a visible and a thermal camera, frame after frame.")
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None: ...


def main() -> None:
    for variable, value in _LIBRARY_DEFAULTS.items():
        os.environ.setdefault(variable, str(value))
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="crossband", standalone_mode=False))
    except typer.TyperException as error:  # a usage error, which may quote a camera's URL
        print(f"error: {redact_secrets(error.format_message())} (see --help)", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        if not (cause := _format_user_error(error)):
            raise
        sys.exit(f"error: {redact_secrets(cause)}")


def _format_user_error(error: Exception) -> str | None:
    """Returns None for a bug, which keeps its traceback."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, CrossbandError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return "out of memory: raise the limit, or use smaller frames"
    if str(error) == "can't start new thread":
        return "out of memory or of threads: raise the limit, or lower --threads"
    return None
