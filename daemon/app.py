"""Assembles a service from its settings. What can fail quickly is tried before torch is loaded."""

import gc
import logging
import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from uuid import uuid4

from crossband.calib.formats import CalibrationFile, read_calibration_file
from crossband.daemon.health import HealthServer
from crossband.daemon.independent_pairs import AlignmentFailures, IndependentPairsCheck
from crossband.daemon.logs import set_up_logging
from crossband.daemon.memory import configure_allocator
from crossband.daemon.outputs.files import (
    check_output_files,
    open_output_files,
    protect_old_outputs,
)
from crossband.daemon.outputs.publisher import Publisher
from crossband.daemon.pipeline import Pipeline
from crossband.daemon.service import Service
from crossband.daemon.settings import (
    DEFAULT_ENDPOINT,
    DEFAULT_METRICS,
    OFF,
    DaemonSettings,
    PipelineSettings,
    PlaybackSettings,
    RegisterSettings,
    ReplaySettings,
)
from crossband.daemon.signals import Signals
from crossband.daemon.sources.pair_source import PairSource, PlaybackSource
from crossband.daemon.sources.rigs import open_live_source, open_rig_recording
from crossband.daemon.sources.transforms import RigTransforms
from crossband.daemon.status import StatusMonitor
from crossband.errors import CrossbandError
from crossband.keys import ServerKeys

log = logging.getLogger(__name__)

_NVIDIA_PATHS = "/proc/driver/nvidia/version", "/etc/nv_tegra_release"  # a desktop; a Jetson


def run_live(settings: DaemonSettings, signals: Signals) -> None:
    configure_allocator()
    set_up_logging(settings.log_format)
    file = _read_calibration(settings)
    source = open_live_source(settings, file.time_offset_ns if file else 0)
    _run_service(settings, source, file, signals)


def run_replay(settings: ReplaySettings, signals: Signals) -> None:
    set_up_logging(settings.log_format)
    if settings.output or settings.render:  # then only the requested sockets are opened
        publish = settings.publish or (None if settings.wait_for_subscriber else OFF)
        sockets = {"publish": publish, "metrics": settings.metrics or OFF}
        settings = settings.model_copy(update=sockets)
    if settings.wait_for_subscriber and settings.publish == OFF:
        raise CrossbandError("--wait-for-subscriber cannot work with --publish off")
    rate = float(settings.publish != OFF) if settings.rate is None else settings.rate
    file = _read_calibration(settings)
    source = _open_playback(settings, file, rate)
    _run_service(settings, source, file, signals, rate == 0, settings.wait_for_subscriber)


def run_register(settings: RegisterSettings, signals: Signals) -> None:
    from crossband.daemon.outputs.registered import RegisteredOutput, check_register_output

    set_up_logging()
    file = _read_calibration(settings)
    source = _open_playback(settings, file, rate=0)
    check_register_output(settings)
    with ExitStack() as stack:
        pipeline, identity, checks = _load_pipeline(settings, source, file, stack, prefetch=True)
        signals.arm()
        paths = stack.enter_context(protect_old_outputs(settings.list_output_paths()))
        output = RegisteredOutput(settings, paths, pipeline.register_pair)
        stack.callback(output.close)
        monitor = StatusMonitor(pipeline, identity | {"rig": "rig"})
        Service(pipeline, monitor, None, [output, *checks], signals).run(False, True)
        for finished in (*checks, output):
            finished.report_result()


def _run_service(
    settings: DaemonSettings,
    source: PairSource,
    file: CalibrationFile | None,
    signals: Signals,
    prefetch: bool = False,
    wait_for_subscriber: bool = False,
) -> None:
    check_output_files(settings)
    with ExitStack() as stack:
        publisher = server = None
        if settings.publish != OFF:
            publisher = Publisher(
                settings.publish or DEFAULT_ENDPOINT,
                settings.rig,
                ServerKeys.load(settings.server_key, settings.allow_clients),
                signals.stop,
                lossless=not source.is_live,
                publish_images=settings.publish_images,
            )
            stack.callback(publisher.close)
        if settings.metrics != OFF:
            server = stack.enter_context(closing(HealthServer(settings.metrics or DEFAULT_METRICS)))
        pipeline, identity, checks = _load_pipeline(settings, source, file, stack, prefetch)
        identity["rig"] = settings.rig
        identity["publishes_images"] = bool(publisher and publisher.publishes_images)
        monitor = StatusMonitor(pipeline, identity)
        signals.arm()
        files = stack.enter_context(open_output_files(settings, monitor.get_status))
        if publisher:
            publisher.get_status = monitor.get_status
            note = "" if publisher.publishes_images else ", without images (--publish-images)"
            log.info("publishing on %s%s", publisher.endpoint, note)
        if server:
            server.start(monitor)
            log.info("metrics at %s", server.url)
        service = Service(pipeline, monitor, publisher, [*files, *checks], signals)
        service.run(wait_for_subscriber, show_progress=settings.log_format == "plain")
        for check in [] if signals.stop.is_set() else checks:
            check.report_result()


def _read_calibration(settings: PipelineSettings) -> CalibrationFile | None:
    if not (path := settings.calibration):
        return None
    return read_calibration_file(path, settings.working_distance, settings.calibration_direction)


def _open_playback(
    settings: PlaybackSettings, file: CalibrationFile | None, rate: float
) -> PlaybackSource:
    if settings.per_pair and file:
        raise CrossbandError(f"--per-pair cannot be combined with --calibration {file.path}")
    recording = open_rig_recording(settings, settings.path, file.time_offset_ns if file else 0)
    return PlaybackSource(recording, rate)


def _load_pipeline(
    settings: PipelineSettings,
    source: PairSource,
    file: CalibrationFile | None,
    stack: ExitStack,
    prefetch: bool,
) -> tuple[Pipeline, dict[str, Any], list[AlignmentFailures | IndependentPairsCheck]]:
    """Returns the pipeline, its fields of the status message, and the checks on a recording."""
    transforms = RigTransforms(settings)

    from crossband.calib.online.calibrator import OnlineCalibrator
    from crossband.calib.online.per_pair import PerPairCalibrator
    from crossband.models.matching.matcher import Matcher
    from crossband.models.matching.tracking import Tracker

    matcher = Matcher(**settings.get_matcher_arguments())
    log.info("scoring with %s (%s) on %s", settings.scorer, matcher.model_id, matcher.device)
    if settings.device == "auto" and matcher.device == "cpu":
        warn_of_unused_gpu()
    checks: list[AlignmentFailures | IndependentPairsCheck] = []
    calibrator: OnlineCalibrator | PerPairCalibrator
    if per_pair := isinstance(settings, PlaybackSettings) and settings.per_pair:
        calibrator = PerPairCalibrator(matcher)
        checks.append(AlignmentFailures(calibrator))
    else:
        calibrator = OnlineCalibrator(
            matcher,
            file,
            settings.pin_calibration,
            source.is_live,
            transforms.get_initial_calibration,
        )
        if not (source.is_live or file):
            checks.append(IndependentPairsCheck(matcher, transforms))
    stack.callback(calibrator.close)
    is_tracked = isinstance(settings, DaemonSettings) and settings.tracking == "on"
    tracker = Tracker(matcher) if is_tracked and not per_pair else None
    prefetch, is_thermal = prefetch and not per_pair, settings.spectrum == "thermal"
    pipeline = Pipeline(source, calibrator, transforms, tracker, matcher, prefetch, is_thermal)
    gc.freeze()  # or a full collection would traverse all of torch's objects, mid-stream
    identity = {"scorer": settings.scorer, "device": matcher.device, "model_id": matcher.model_id}
    return pipeline, identity | {"run_id": uuid4().hex[:16]}, checks


def warn_of_unused_gpu() -> None:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_hidden and any(Path(path).exists() for path in _NVIDIA_PATHS):
        log.warning(
            "this machine has an NVIDIA driver, but torch cannot use a GPU, so matching runs on "
            "the CPU; give --device cuda to make that an error, or --device cpu to accept it"
        )
