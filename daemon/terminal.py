"""The live progress line and the closing summary."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from crossband.frames import MODALITIES, FrameCounter
from crossband.wire import StatusMessage

if TYPE_CHECKING:
    from crossband.daemon.status import Statistics


@contextmanager
def open_progress_line(total: int | None, enabled: bool) -> Iterator[Callable[[int, str], None]]:
    """Gives a function of a count and a text that redraws the line, if stderr is a terminal."""
    if not (enabled and sys.stderr.isatty()):
        yield lambda count, text: None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.BarColumn(16), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    columns = bar if total else (progress.SpinnerColumn(), progress.TimeElapsedColumn())
    with progress.Progress(
        *columns,
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True, markup=False, highlight=False),
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as line:
        task = line.add_task("", total=total)
        yield lambda count, text: line.update(task, completed=count, description=text, refresh=True)


def format_status(status: StatusMessage) -> str:
    dropped = sum(sum(camera["dropped"].values()) for camera in status.cameras.values())
    return (
        f"{status.state}  {status.pairs_per_second:.0f} pairs/s  {status.matches} matches  "
        f"{(status.latency_ns or 0) / 1e6:.0f} ms  {dropped} dropped"
    )


def format_summary(statistics: "Statistics", counter: FrameCounter, seconds: float) -> str:
    pairs, empty_count = statistics.matches.count, statistics.matches.counts[0]
    text = f"{pairs} pairs in {seconds:.1f} s ({pairs / max(seconds, 1e-3):.1f} a second)"
    if pairs:
        text += f", {statistics.matches.mean:.0f} matches a pair"
        text += f", {empty_count} pairs with no matches" if empty_count else ""
        text += f", mean latency {statistics.latency.mean * 1000:.1f} ms"
    return f"{text}; {format_drop_counts(counter)}"


def format_drop_counts(counter: FrameCounter) -> str:
    drops = [
        f"{count} {modality} {reason}"
        for modality in MODALITIES
        for reason, count in counter.get_drop_counts(modality).items()
    ]
    return f"frames dropped: {', '.join(drops) or 'none'}"
