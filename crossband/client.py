"""Receives matches. Imports only NumPy, pyzmq and msgpack."""

import logging
import math
import time
from collections.abc import AsyncIterator, Generator, Iterator
from dataclasses import replace
from typing import TypeVar
from uuid import uuid4

import zmq

from crossband import transport, wire
from crossband.geometry import Calibration
from crossband.keys import KeyFile
from crossband.limits import MAX_FRAME_PIXELS, MAX_MESSAGE_BYTES
from crossband.wire import MatchMessage, Message, PreviewMessage, StatusMessage

_FRESH_SECONDS = 0.1
_CATCH_UP_SECONDS = 0.4
_SILENT_SECONDS = 3.0  # status comes every second
_MAX_IMAGE_BYTES = 16 * MAX_FRAME_PIXELS  # four float32 channels

log = logging.getLogger(__name__)

T = TypeVar("T")
# Yields a deadline whenever it must wait for the socket, so that the blocking and the asyncio
# methods share one implementation.
Operation = Generator[float, None, T]


class Subscriber:
    """Receives the messages of a daemon, which may start later or restart.

    `for` and `async for` give every match message, and end when a replay does. The attributes
    change only while receiving. Use it from one thread.

    Args:
        endpoint: The daemon's `--publish` endpoint.
        rig: Receive only this rig's messages.
        server_key: The daemon's `.key` file, if it encrypts.
        client_key: This client's `.key_secret` file.
        frames: Request `visible_image` and `thermal_image` on each match message.
        registration: Request `registration` on each match message.

    Raises:
        CrossbandError: `endpoint` or a key file is invalid.
    """

    def __init__(
        self,
        endpoint: str = wire.DEFAULT_ENDPOINT,
        rig: str | None = None,
        server_key: KeyFile | None = None,
        client_key: KeyFile | None = None,
        *,
        frames: bool = False,
        registration: bool = False,
    ) -> None:
        self.status: StatusMessage | None = None
        self.lost = 0  # messages that were published since the first received, and never came
        self.calibration: Calibration | None = None  # that of the last message returned
        self._positions: dict[str, tuple[str, int]] = {}  # run id and seq, by rig
        self._catch_up_time = self._receive_time = -math.inf
        self._client_id, self._topic_suffix = uuid4().hex[:16], f"/{rig} " if rig else "/"
        self._requests = {"frames": frames, "registration": registration}
        self._wants_previews = False
        self._topics: list[str] = []
        limit: dict[int, int] = {zmq.MAXMSGSIZE: _MAX_IMAGE_BYTES if frames else MAX_MESSAGE_BYTES}
        self._connection = transport.Connection(zmq.SUB, endpoint, server_key, client_key, limit)
        self._socket = self._connection.socket
        self._monitor = transport.DisconnectMonitor(self._socket)
        self._update_subscriptions()

    def __iter__(self) -> Iterator[MatchMessage]:
        while message := self.recv():
            yield message

    async def __aiter__(self) -> AsyncIterator[MatchMessage]:
        while message := await self.recv_async():
            yield message

    def recv(self, timeout: float | None = None) -> MatchMessage | None:
        """Returns the next matches; None after `timeout` seconds, or at the end of a replay."""
        return self._run_blocking(self._read_matches(_compute_deadline(timeout)))

    def latest(self, timeout: float | None = 1.0) -> MatchMessage | None:
        """Returns the newest matches, skipping older ones; None if none arrive in `timeout`."""
        return self._run_blocking(self._read_latest_matches(_compute_deadline(timeout)))

    def recv_any(self, timeout: float | None = None) -> Message | None:
        """Returns the next message of any kind; None after `timeout` seconds."""
        return self._run_blocking(self._read_message(_compute_deadline(timeout)))

    async def recv_async(self, timeout: float | None = None) -> MatchMessage | None:
        """As `recv`. Cancelling it loses no message."""
        return await self._run_async(self._read_matches(_compute_deadline(timeout)))

    async def latest_async(self, timeout: float | None = 1.0) -> MatchMessage | None:
        """As `latest`."""
        return await self._run_async(self._read_latest_matches(_compute_deadline(timeout)))

    def want_previews(self, enabled: bool = True) -> None:
        """Requests small JPEG copies of the frames, which `recv_any` then returns."""
        self._wants_previews = enabled
        self._update_subscriptions()

    def want_registration(self, enabled: bool = True) -> None:
        """Changes the constructor's `registration`. Pairs in transit may be lost or repeated."""
        self._requests["registration"] = enabled
        self._update_subscriptions()

    @property
    def finished(self) -> bool:
        """Whether the daemon's last status was `finished`."""
        return self.status is not None and self.status.state == "finished"

    @property
    def alive(self) -> bool:
        """Whether a running daemon sent a message of any kind in the last 3 s."""
        return not self.finished and time.monotonic() - self._receive_time < _SILENT_SECONDS

    def close(self) -> None:
        self._monitor.close()
        self._socket.close()

    def __enter__(self) -> "Subscriber":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _update_subscriptions(self) -> None:
        """A client that requests extras gets its matches on its own topic instead."""
        extras = "+".join(name for name, is_requested in self._requests.items() if is_requested)
        kinds = [StatusMessage.kind]  # first, as a waiting replay starts on seeing the matches'
        kinds += [] if extras else [MatchMessage.kind]
        kinds += [f"{wire.CLIENT_TOPIC}/{self._client_id}/{extras}"]
        kinds += [PreviewMessage.kind] if self._wants_previews else []
        previous, self._topics = self._topics, [kind + self._topic_suffix for kind in kinds]
        for topic in self._topics:
            if topic not in previous:
                self._socket.subscribe(topic)
        for topic in previous:
            if topic not in self._topics:
                self._socket.unsubscribe(topic)

    def _run_blocking(self, operation: Operation[T]) -> T:
        try:
            while True:
                self._socket.poll(_compute_poll_timeout_ms(next(operation)))
        except StopIteration as stop:
            return stop.value

    async def _run_async(self, operation: Operation[T]) -> T:
        import asyncio  # slow to import, and unused by blocking callers

        from zmq.asyncio import Poller

        await asyncio.sleep(0)  # or a backlog would starve the other tasks
        poller = Poller()
        poller.register(self._socket, zmq.POLLIN)
        try:
            while True:
                await poller.poll(_compute_poll_timeout_ms(next(operation)))
        except StopIteration as stop:
            return stop.value

    def _read_message(self, deadline: float) -> Operation[Message | None]:
        while not (message := self._try_receive()) and time.monotonic() < deadline:
            yield deadline
        return message

    def _read_matches(self, deadline: float) -> Operation[MatchMessage | None]:
        while message := (yield from self._read_message(deadline)):
            if isinstance(message, MatchMessage):
                return message
            if isinstance(message, StatusMessage) and message.ends_replay:
                break
        return None

    def _read_latest_matches(self, deadline: float) -> Operation[MatchMessage | None]:
        was_idle = time.monotonic() - self._catch_up_time > _FRESH_SECONDS
        newest = self._drain_queue()
        if not newest and not (self.status and self.status.ends_replay):
            newest = yield from self._read_matches(deadline)
        # Full queues drop the newest messages, so the end of a backlog can still be old.
        deadline = _compute_deadline(_CATCH_UP_SECONDS)
        while (
            was_idle and newest and _get_age_seconds(newest) > _FRESH_SECONDS and not self.finished
        ):
            newer = yield from self._read_matches(deadline)
            newest = self._drain_queue() or newer or newest
            if not newer or time.monotonic() >= deadline:
                break
        self._catch_up_time = time.monotonic()
        if newest and newest.calibration:  # a later status may have held another
            self.calibration = newest.calibration
        return newest

    def _drain_queue(self) -> MatchMessage | None:
        newest = None
        while message := self._try_receive():
            if isinstance(message, MatchMessage):
                newest = message
        return newest

    def _try_receive(self) -> Message | None:
        is_disconnected = self._monitor.check_disconnected()  # before the queue is seen empty
        if transport.has_input(self._socket):
            message = self._receive_message()
        elif not (self.status and self.status.mode == "replay" and not self.finished):
            # Not during a replay: one that is only suspended would lose its queued messages.
            self._connection.record_attempt(succeeded=False)
            return None
        elif is_disconnected:
            detail = "error: the replay closed its connection before its last message"
            log.warning("%s", detail)
            message = replace(self.status, state="finished", detail=detail, last_seq=None)
        else:
            return None
        if isinstance(message, StatusMessage):
            self._record_status(message)
        elif isinstance(message, MatchMessage):
            self._record_matches(message)
        return message

    def _receive_message(self) -> Message:
        parts = [part.buffer for part in self._socket.recv_multipart(copy=False)]
        self._connection.record_attempt(succeeded=True)
        self._receive_time = time.monotonic()
        message = wire.decode(*parts)
        is_own_topic = bytes(parts[0][:16]).startswith(wire.CLIENT_TOPIC.encode())
        if is_own_topic or (isinstance(message, StatusMessage) and message.ends_replay):
            # A subscription is the only thing that a SUB socket can send.
            self._socket.subscribe(topic := f"{wire.ACK_TOPIC}/{self._client_id}")
            self._socket.unsubscribe(topic)
        return message

    def _record_status(self, status: StatusMessage) -> None:
        is_new_run = not self.status or self.status.run_id != status.run_id
        if is_new_run and self._requests["frames"] and status.publishes_images is False:
            log.warning("frames=True has no effect: see the daemon's --publish-images")
        self.status, self.calibration = status, wire.load_calibration_fields(status.calibration)
        if self.finished and status.last_seq is not None:
            self._count_lost(status, status.last_seq, received=0)

    def _record_matches(self, message: MatchMessage) -> None:
        if self.status and self.status.rig == message.rig and self.status.run_id != message.run_id:
            self.status = None
        if message.calibration or not message.calibration_id:  # 0.1 daemons send only the id
            self.calibration = message.calibration
        self._count_lost(message, message.seq, received=1)

    def _count_lost(self, message: Message, seq: int, received: int) -> None:
        run_id, last_seq = self._positions.get(message.rig, ("", 0))
        if run_id == message.run_id:
            self.lost += max(0, seq - last_seq - received)
        self._positions[message.rig] = message.run_id, seq


def _compute_deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def _compute_poll_timeout_ms(deadline: float) -> int:
    """At most a second, so that an idle connection is noticed."""
    return math.ceil(1000 * min(max(deadline - time.monotonic(), 0), 1))


def _get_age_seconds(message: MatchMessage) -> float:
    return abs(time.time_ns() - message.sent_ns) / 1e9
