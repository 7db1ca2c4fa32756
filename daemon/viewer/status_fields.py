"""The view's text and plots."""

from collections import deque
from typing import Any

from crossband.wire import MatchMessage, StatusMessage

PLOT_SECONDS = 60
PLOT_TITLES = "Pairs a second", "Latency, ms"


def format_status_fields(status: StatusMessage) -> dict[str, str]:
    alignment = status.alignment
    dropped_count = sum(sum(camera["dropped"].values()) for camera in status.cameras.values())
    return {
        "Drift": _format_value(alignment.get("drift_px"), "{:.1f} px"),
        "Parallax": _format_value(alignment.get("parallax_px"), "{:.1f} px"),
        "Skew": _format_value(status.skew_ns and status.skew_ns / 1e6, "{:+.0f} ms"),
        "Frames dropped": str(dropped_count),
        "Calibration": alignment.get("origin") or "none",
    }


def explain_missing_panels(message: MatchMessage) -> str:
    """Returns the text in place of the panels that need a calibration."""
    if message.state == "wrong_size":
        return "The calibration is for frames of another size"
    return "No calibration yet"


class PlotHistory:
    """The last `PLOT_SECONDS` of each of `PLOT_TITLES`."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float, float | None]] = deque()

    def add_sample(self, seconds: float, pairs_per_second: float, latency_ns: float | None) -> None:
        latency_ms = None if latency_ns is None else latency_ns / 1e6
        self._samples.append((seconds, pairs_per_second, latency_ms))
        while self._samples[0][0] < seconds - PLOT_SECONDS:
            self._samples.popleft()

    def get_plots(self, now: float, is_running: bool = True) -> list[dict[str, Any]]:
        """Returns each plot's title, current value, y limit, duration, and points in 0..1."""
        samples = [sample for sample in self._samples if sample[0] >= now - PLOT_SECONDS]
        start = samples[0][0] if samples else now
        seconds, plots = max(now - start, 1.0), []
        for column, title in enumerate(PLOT_TITLES, 1):
            series = [(row[0], value) for row in samples if (value := row[column]) is not None]
            limit = _round_up(max((value for _, value in series), default=0))
            current = samples[-1][column] if samples and is_running else None
            plots.append(
                {
                    "title": title,
                    "value": _format_value(current, "{:.1f}"),
                    "range": f"0 to {limit}, last {seconds:.0f} s",
                    "points": [((x - start) / seconds, y / limit) for x, y in series],
                }
            )
        return plots


def _round_up(value: float) -> int:
    return next(step * 10**n for n in range(20) for step in (1, 2, 4, 6) if step * 10**n > value)


def _format_value(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)
