"""Recording a rig until a timeout, a signal or a write error."""

import logging
import math
import time
from pathlib import Path

from crossband.daemon import terminal
from crossband.daemon.logs import set_up_logging
from crossband.daemon.signals import Signals
from crossband.daemon.sources.observer import FrameObserver
from crossband.daemon.sources.recorder import Recorder
from crossband.errors import CrossbandError
from crossband.rig_settings import RigSettings

log = logging.getLogger(__name__)


def record_rig(
    settings: RigSettings, directory: Path, seconds: float | None, signals: Signals
) -> None:
    set_up_logging()
    observer = FrameObserver()
    recorder = Recorder(directory, observer.counter, settings.threads)
    signals.arm()
    try:
        with observer.observe_frames(settings, recorder.add_frame):
            _wait_for_end(observer, recorder, seconds or math.inf, signals)
    finally:
        _flush_frames(recorder, signals)
    if any(recorder.saved_counts.values()):
        log.info("%s: %s", directory, _describe_progress(recorder, observer))
    if recorder.error:
        raise recorder.error
    for modality, reader in observer.readers.items():
        if not recorder.saved_counts[modality] and not signals.stop.is_set():
            raise CrossbandError(f"nothing was recorded from the {reader.get_fault() or modality}")


def _wait_for_end(
    observer: FrameObserver, recorder: Recorder, seconds: float, signals: Signals
) -> None:
    deadline = time.monotonic() + seconds
    with terminal.open_progress_line(None, True) as show_progress:
        while not (observer.has_ended or recorder.error) and time.monotonic() < deadline:
            show_progress(0, _describe_progress(recorder, observer))
            if signals.wait(min(0.25, deadline - time.monotonic())) == "stop":
                return


def _flush_frames(recorder: Recorder, signals: Signals) -> None:
    """Waits until every queued frame is written; a further signal ends the wait on a hung disk."""
    recorder.close()
    if recorder.join(timeout=1):
        return
    while signals.wait(0):  # a repeated signal, sent before the message, discards nothing
        pass
    log.info("writing the queued frames; Ctrl-C discards them")
    while not recorder.join(timeout=0.25):
        if signals.wait(0) == "stop":
            raise CrossbandError("interrupted: the frames that were still queued are not saved")


def _describe_progress(recorder: Recorder, observer: FrameObserver) -> str:
    visible_count, thermal_count = recorder.saved_counts.values()
    drops = terminal.format_drop_counts(observer.counter)
    return f"saved {visible_count} visible and {thermal_count} thermal frames; {drops}"
