"""The Prometheus metrics, read from the status monitor at each scrape."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from crossband.daemon.status import Histogram, StatusMonitor
from crossband.frames import DropReason
from crossband.wire import State, StatusMessage

Labels = tuple[str, ...]
Samples = Iterable[tuple[Labels, float | None]]


def create_registry(monitor: StatusMonitor) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_DaemonCollector(monitor))
    ProcessCollector(namespace="crossband", registry=registry)
    return registry


class _DaemonCollector(Collector):
    """Every metric is named crossband_*, and labelled with the rig."""

    def __init__(self, monitor: StatusMonitor) -> None:
        self._monitor, self._rig = monitor, monitor.identity["rig"]

    def collect(self) -> Iterator[Metric]:
        status = self._monitor.get_status()
        yield from self._collect_state(status)
        yield from self._collect_cameras(status)
        yield from self._collect_pairs()

    def _collect_state(self, status: StatusMessage) -> Iterator[Metric]:
        names = "scorer", "device", "model_id", "calibration_id"
        info = tuple(getattr(status, name) or "" for name in names)
        yield self._build_metric("info", "What is running.", [(info, 1)], names)
        states = [((state,), state == status.state) for state in get_args(State)]
        yield self._build_metric(
            "state", "1 for the state in the status message.", states, ("state",)
        )
        for name, key, help_text in (
            ("drift_pixels", "drift_px", "How far the rig is from its calibration, in thermal px."),
            ("parallax_pixels", "parallax_px", "Displacement that depth explains, in thermal px."),
            ("recalibrations_total", "recalibrations", "Recalibrations since the start."),
        ):
            yield self._build_metric(name, help_text, [((), status.alignment[key])])
        offset = [((), status.alignment["time_offset_ns"] / 1e9)]
        yield self._build_metric("time_offset_seconds", "Added to thermal capture times.", offset)

    def _collect_cameras(self, status: StatusMessage) -> Iterator[Metric]:
        cameras = status.cameras.items()
        for name, key, help_text in (
            ("frames_total", "frames", "Frames read."),
            ("camera_connected", "connected", "1 while the camera is sending."),
            ("camera_frames_per_second", "frames_per_second", "A live camera's measured rate."),
            ("camera_reconnects_total", "reconnects", "Reconnections since the start."),
        ):
            samples = [((modality,), camera[key]) for modality, camera in cameras]
            yield self._build_metric(name, help_text, samples, ("camera",))
        drops = [
            ((modality, reason), camera["dropped"].get(reason, 0))
            for modality, camera in cameras
            for reason in get_args(DropReason)
        ]
        labels = "camera", "reason"
        yield self._build_metric(
            "frames_dropped_total", "Frames read and not matched.", drops, labels
        )

    def _collect_pairs(self) -> Iterator[Metric]:
        totals = self._monitor.statistics
        yield self._build_metric("pairs_total", "Pairs matched.", [((), totals.matches.count)])
        yield self._build_metric("matches_total", "Matches published.", [((), totals.matches.sum)])
        for name, histogram, help_text in (
            ("matches_per_pair", totals.matches, "Matches in each pair."),
            ("match_score", totals.scores, "The score of each match."),
            ("latency_seconds", totals.latency, "From a pair's arrival to its publishing."),
            ("skew_seconds", totals.skew, "Time between a pair's two captures."),
        ):
            yield self._build_histogram(name, help_text, {(): histogram})
        stages: dict[Labels, Histogram] = {(name,): h for name, h in totals.stages.items()}
        yield self._build_histogram(
            "stage_seconds", "Time by stage; some overlap.", stages, ("stage",)
        )

    def _build_metric(
        self, name: str, help_text: str, samples: Samples, labels: Labels = ()
    ) -> Metric:
        family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        metric = family(f"crossband_{name}", help_text, labels=("rig", *labels))
        for values, value in samples:
            if value is not None:
                metric.add_metric((self._rig, *values), value)
        return metric

    def _build_histogram(
        self, name: str, help_text: str, histograms: dict[Labels, Histogram], labels: Labels = ()
    ) -> Metric:
        metric = HistogramMetricFamily(f"crossband_{name}", help_text, labels=("rig", *labels))
        for values, histogram in histograms.items():
            bounds = map(floatToGoString, histogram.bounds)
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            metric.add_metric((self._rig, *values), buckets, histogram.sum)
        return metric
