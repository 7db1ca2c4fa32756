"""Following a daemon on behalf of the open pages."""

import math
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import zmq

from crossband import transport, wire
from crossband.client import Subscriber
from crossband.daemon.viewer.snapshot import Snapshot
from crossband.daemon.viewer.status_fields import PlotHistory, format_status_fields
from crossband.errors import CrossbandError
from crossband.keys import KeyFile
from crossband.limits import MAX_MESSAGE_BYTES
from crossband.wire import MatchMessage, Message, StatusMessage

_PAGE_TIMEOUT_SECONDS = 3.0  # after the last request, previews are unsubscribed
_POLL_TIMEOUT_SECONDS = 0.5  # that a request waits for a new snapshot
_MAX_AGE_SECONDS = 3.0  # of a snapshot or a status that counts as current
_STATES_WITHOUT_PAIRS = "starting", "disconnected", "frozen", "out_of_sync", "stalled", "finished"


@dataclass
class _Run:
    """Everything that is known of one run, and discarded with it."""

    id: str = ""
    initial_lost_count: int = 0
    matches: MatchMessage | None = None
    snapshot: Snapshot | None = None
    history: PlotHistory = field(default_factory=PlotHistory)
    latencies_ns: deque[int] = field(default_factory=lambda: deque(maxlen=1024))  # since a status


class StreamMonitor:
    """`follow_stream` owns the sockets; the other methods may be called from any thread."""

    def __init__(
        self, endpoint: str, rig: str | None, server_key: KeyFile | None, client_key: KeyFile | None
    ) -> None:
        self._endpoint, self._rig = endpoint, rig
        self._subscriber = Subscriber(endpoint, rig, server_key, client_key)
        # The status of every rig, to name those that are there when `rig` is not.
        limit: dict[int, int] = {zmq.MAXMSGSIZE: MAX_MESSAGE_BYTES}
        self._all_statuses = transport.Connection(zmq.SUB, endpoint, server_key, client_key, limit)
        if rig:
            self._all_statuses.socket.subscribe(StatusMessage.kind)
        self._other_rigs: dict[str, float] = {}  # when each was last heard
        self._run, self._error = _Run(), ""
        self._changed = threading.Condition()
        self._request_time = -math.inf

    @property
    def snapshot(self) -> Snapshot | None:
        return self._run.snapshot

    def follow_stream(self) -> None:
        """Never returns. Images cost the daemon time, so they are requested only for a page."""
        subscriber = self._subscriber
        while True:
            has_page = time.monotonic() - self._request_time < _PAGE_TIMEOUT_SECONDS
            subscriber.want_previews(has_page)
            # A 0.1 daemon, which does not state `publishes_images`, has no registration either.
            has_images = not subscriber.status or bool(subscriber.status.publishes_images)
            subscriber.want_registration(has_page and has_images)
            try:
                self._receive_other_rigs()
                if message := subscriber.recv_any(0.1):
                    with self._changed:
                        self._handle_message(message)
            except CrossbandError as error:
                self._error = str(error)

    def get_update(self, shown_id: str | None) -> dict[str, Any]:
        """Returns the status; with `shown_id`, also any other snapshot that is or soon arrives."""
        self._request_time = time.monotonic()

        def has_new_snapshot() -> bool:
            return shown_id is not None and bool(self.snapshot) and self._snapshot_id != shown_id

        with self._changed:
            is_new = self._changed.wait_for(has_new_snapshot, _POLL_TIMEOUT_SECONDS)
            snapshot, update = self.snapshot, self._describe_run()
        return update | {"snapshot": snapshot.page_data} if snapshot and is_new else update

    def close(self) -> None:
        self._subscriber.close()
        self._all_statuses.socket.close()

    @property
    def _snapshot_id(self) -> str | None:
        return self.snapshot.id if self.snapshot else None

    def _receive_other_rigs(self) -> None:
        while transport.has_input(self._all_statuses.socket):
            rig = wire.decode(self._all_statuses.socket.recv()).rig
            self._other_rigs[rig] = time.monotonic()

    def _handle_message(self, message: Message) -> None:
        self._error = ""
        if message.run_id != self._run.id:
            self._run = _Run(message.run_id, self._subscriber.lost)
        run = self._run
        if isinstance(message, MatchMessage):
            run.matches = message
            run.latencies_ns.append(message.latency_ns)
        elif isinstance(message, StatusMessage):
            latency_ns = median(run.latencies_ns) if run.latencies_ns else None
            run.history.add_sample(time.monotonic(), message.pairs_per_second, latency_ns)
            run.latencies_ns.clear()
        elif run.matches and run.matches.seq == message.seq:
            run.snapshot = Snapshot(run.matches, message)
            self._changed.notify_all()

    def _describe_run(self) -> dict[str, Any]:
        subscriber, run, now = self._subscriber, self._run, time.monotonic()
        is_known = subscriber.alive or subscriber.finished
        status = subscriber.status if is_known else None
        age = now - run.snapshot.receive_time if run.snapshot else math.inf
        has_pairs = status is not None and status.state not in _STATES_WITHOUT_PAIRS
        update = {
            "run_id": run.id,
            "snapshot_id": self._snapshot_id,
            "is_stale": age > _MAX_AGE_SECONDS or not has_pairs,
            "age_seconds": age,
            "placeholder": _explain_missing_images(status),
            "plots": run.history.get_plots(now, subscriber.alive),
        }
        if status is None:
            return update | {"state": "waiting", "detail": self._error or self._explain_silence()}
        lost_count = subscriber.lost - run.initial_lost_count
        return update | {
            "rig": status.rig,
            "state": status.state,
            "detail": status.detail,
            "fields": format_status_fields(status) | {"Messages lost": str(lost_count)},
        }

    def _explain_silence(self) -> str:
        since = time.monotonic() - _MAX_AGE_SECONDS
        rigs = sorted(rig for rig, heard in list(self._other_rigs.items()) if heard > since)
        if rigs and self._rig not in rigs:
            return f"no rig named {self._rig!r} on {self._endpoint}, which has: {', '.join(rigs)}"
        return f"nothing is heard from {self._endpoint}"


def _explain_missing_images(status: StatusMessage | None) -> str:
    if status is None:
        return "No images until a daemon is heard"
    if status.publishes_images is False:
        return "The daemon withholds images on this endpoint: see its --publish-images"
    if status.state == "finished":
        return "This run ended before it sent images. Start it again with this page open."
    return "No images yet"
