"""The running daemon: a worker thread matches, and the main thread reports its status."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from crossband.daemon import terminal
from crossband.daemon.health import notify_systemd
from crossband.daemon.memory import MemoryTrimmer
from crossband.daemon.outputs.base import Output
from crossband.daemon.outputs.publisher import Publisher
from crossband.daemon.pipeline import PairResult, Pipeline
from crossband.daemon.signals import Signals
from crossband.daemon.status import StatusMonitor
from crossband.redaction import redact_secrets
from crossband.wire import MatchMessage

log = logging.getLogger(__name__)

_STATUS_INTERVAL_SECONDS = 1.0
_POLL_INTERVAL_SECONDS = 0.25
_STOP_TIMEOUT_SECONDS = 0.6  # for the pair in progress


class Service:
    def __init__(
        self,
        pipeline: Pipeline,
        monitor: StatusMonitor,
        publisher: Publisher | None,
        outputs: Sequence[Output],
        signals: Signals,
    ) -> None:
        self._pipeline, self._source, self._monitor = pipeline, pipeline.source, monitor
        self._publisher, self._signals = publisher, signals
        self._outputs = [publisher, *outputs] if publisher else outputs
        self._reload_requested = threading.Event()
        self._error: BaseException | None = None
        self._is_complete = False
        self._seq = 0
        self._start_time: float | None = None

    def run(self, wait_for_subscriber: bool, show_progress: bool) -> None:
        """Runs until the source ends or a stop signal arrives."""
        worker = threading.Thread(
            target=self._run_worker, args=[wait_for_subscriber], name="matcher", daemon=True
        )
        worker.start()
        notify_systemd("READY=1")
        with terminal.open_progress_line(self._source.length, show_progress) as update_progress:
            self._supervise_worker(update_progress)
        notify_systemd("STOPPING=1")
        seconds = time.monotonic() - (self._start_time or time.monotonic())
        self._source.close()
        worker.join(_STOP_TIMEOUT_SECONDS)
        if self._signals.stop_is_error and not (self._is_complete or self._error):
            self._error = self._signals.create_error(f"after {self._seq} pairs")
        self._report_end(seconds)
        if self._error:
            raise self._error

    def _supervise_worker(self, update_progress: Callable[[int, str], None]) -> None:
        state, next_status_time, event = "starting", 0.0, None
        trimmer = MemoryTrimmer()
        while event not in ("stop", "done"):
            if event == "reload":
                self._reload_requested.set()
            status, now = self._monitor.get_status(), time.monotonic()
            trimmer.trim_if_due(state_has_changed=status.state != state != "starting")
            if status.state != state:
                log.info("state: %s", ": ".join(filter(None, (status.state, status.detail))))
                notify_systemd(f"STATUS={status.state}")
            if status.state != state or now >= next_status_time:
                state, next_status_time = status.state, now + _STATUS_INTERVAL_SECONDS
                if self._publisher:
                    self._publisher.send_status(status)
            if self._monitor.is_alive:
                notify_systemd("WATCHDOG=1")
            update_progress(self._seq, terminal.format_status(status))
            event = self._signals.wait(min(_POLL_INTERVAL_SECONDS, next_status_time - now))

    def _report_end(self, seconds: float) -> None:
        summary = terminal.format_summary(self._monitor.statistics, self._source.counter, seconds)
        if self._seq or not self._error:
            log.info("%s", summary)
        if self._publisher:
            detail = redact_secrets(f"error: {self._error}") if self._error else summary
            status = replace(self._monitor.get_status(), state="finished", detail=detail)
            self._publisher.send_final_status(status)

    def _run_worker(self, wait_for_subscriber: bool) -> None:
        try:
            if wait_for_subscriber and self._publisher:
                log.info("waiting for a subscriber")
                self._publisher.wait_for_subscriber()
            self._start_time = time.monotonic()
            self._source.start()
            self._process_pairs()
        except BaseException as error:  # raised again by `run`
            self._error = error
        self._signals.post("done")

    def _process_pairs(self) -> None:
        with closing(self._pipeline) as pipeline:
            while not (pipeline.has_ended or self._signals.stop.is_set()):
                self._monitor.record_heartbeat()
                has_pair = pipeline.read_pairs(timeout=0.5)
                if self._reload_requested.is_set():
                    self._reload_requested.clear()
                    pipeline.calibrator.reload_file()
                if has_pair:
                    requests = [output.needs_registration for output in self._outputs]
                    self._publish_result(pipeline.process_pair(any(requests)))
            if not self._signals.stop.is_set():
                self._is_complete = True
                pipeline.check_edge_blending()

    def _publish_result(self, result: PairResult) -> None:
        matched_ns = time.monotonic_ns()
        message = build_message(
            result, self._monitor.identity, self._seq, matched_ns, self._pipeline.is_tracking
        )
        for output in self._outputs:
            output.write(message, result.pair)
        self._seq += 1
        stage_seconds = result.matches.stage_seconds | {
            "match": (matched_ns - result.start_ns) / 1e9,
            "publish": (time.monotonic_ns() - matched_ns) / 1e9,
        }
        if self._monitor.record_pair(message, result, stage_seconds):
            self._signals.post("changed")


def build_message(
    result: PairResult,
    identity: Mapping[str, Any],
    seq: int,
    matched_ns: int,
    is_tracking: bool = False,
) -> MatchMessage:
    pair, matches, calibration = result.pair, result.matches, result.calibration
    arrived_ns = max(pair.visible.arrived_ns or 0, pair.thermal.arrived_ns or 0)
    position_xyz, track_id = None, matches.track_id
    if is_tracking and not len(matches):
        track_id = np.empty(0, np.int64)
    if calibration and calibration.is_metric:
        positions = calibration.triangulate(matches.visible_xy, matches.thermal_xy)
        position_xyz = positions.astype(np.float32)
    return MatchMessage(
        rig=identity["rig"],
        run_id=identity["run_id"],
        seq=seq,
        state=result.state,
        visible_frame=pair.visible.number,
        thermal_frame=pair.thermal.number,
        visible_time_ns=pair.visible.time_ns,
        thermal_time_ns=pair.thermal.time_ns,
        clock=pair.visible.clock,
        skew_ns=pair.skew_ns,
        visible_size=pair.visible.size,
        thermal_size=pair.thermal.size,
        sequence=_sanitize_file_name(pair.sequence),
        name=_sanitize_file_name(pair.name),
        model_id=identity["model_id"],
        calibration_id=calibration.id if calibration else None,
        latency_ns=matched_ns - (arrived_ns or result.start_ns),
        sent_ns=time.time_ns(),
        visible_xy=matches.visible_xy,
        thermal_xy=matches.thermal_xy,
        score=matches.score,
        track_id=track_id,
        sigma_px=matches.sigma_px,
        position_xyz=position_xyz,
        calibration=calibration,
        registration=result.registration,
    )


def _sanitize_file_name(name: str) -> str:
    """Replaces bytes that are not valid UTF-8."""
    return name.encode(errors="replace").decode()
