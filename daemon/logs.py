"""Logging to standard error: plain or JSON, rate-limited, and free of passwords."""

import json
import logging
import sys
import time
from datetime import datetime, timezone

from crossband.redaction import redact_secrets

_MAX_LINES, _PERIOD_SECONDS = 10, 30.0  # for each call site


def set_up_logging(log_format: str = "plain") -> None:
    logger = logging.getLogger("crossband")
    logger.handlers = [_Handler(as_json=log_format == "json")]
    logger.setLevel(logging.INFO)
    logger.propagate = False


class _Handler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        # The start time and line count of the current period, by call site.
        self._windows: dict[tuple[str, int], tuple[float, int]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        suppressed_count = self._apply_rate_limit((record.pathname, record.lineno))
        if suppressed_count is None:
            return
        text = redact_secrets(self.format(record))
        if suppressed_count:
            text += f" ({suppressed_count} similar lines were suppressed)"
        try:
            # Looked up each time, as the progress line swaps the stream to stay below the logs.
            print(self._format_line(record, text), file=sys.stderr, flush=True)
        except OSError:  # a closed terminal must not stop matching
            self.handleError(record)

    def _apply_rate_limit(self, call_site: tuple[str, int]) -> int | None:
        """Returns None to suppress the line; else the count suppressed before it."""
        now = time.monotonic()
        start, count = self._windows.get(call_site, (now, 0))
        if now - start > _PERIOD_SECONDS:
            self._windows[call_site] = now, 1
            return max(0, count - _MAX_LINES)
        self._windows[call_site] = start, count + 1
        return 0 if count < _MAX_LINES else None

    def _format_line(self, record: logging.LogRecord, text: str) -> str:
        level = record.levelname.lower()
        if self._as_json:
            timestamp = datetime.fromtimestamp(record.created, timezone.utc).isoformat(
                timespec="milliseconds"
            )
            return json.dumps({"time": timestamp, "level": level, "message": text})
        if not record.exc_info:  # a file's name may hold a newline, or a terminal's escape codes
            text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
        return text if record.levelno <= logging.INFO else f"{level}: {text}"
