"""The ZeroMQ socket for matches, status, previews and frames. See docs/wire-format.md."""

import logging
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import zmq

from crossband import transport, wire
from crossband.daemon.settings import PublishImages
from crossband.frames import Pair
from crossband.images import encode_jpeg, sample_values
from crossband.keys import ServerKeys

log = logging.getLogger(__name__)

_QUEUE_LENGTH = 256  # messages, for each subscriber
# A client's unacknowledged messages; one is always allowed, and a second of any size.
_WINDOW_BYTES, _WINDOW_LENGTH = 32 * 2**20, 128
_SAFE_MESSAGE_COUNT = 900  # fewer fit in a subscriber's receive queue, which holds 1000
_FLUSH_SECONDS, _ACK_TIMEOUT_SECONDS, _POLL_SECONDS, _BLOCKED_LOG_SECONDS = 0.3, 1.0, 0.002, 5.0
_PREVIEW_MAX_SIDE, _PREVIEW_MAX_RATE = 1024, 15
_PREVIEW_TIME_FRACTION = 0.04  # of the matching thread's; larger frames get fewer previews
_BROADCAST_KINDS = [b"matches", b"status", b"preview"]
_CLIENT_PREFIX = re.compile(rb"client/(\w{1,64})/([a-z+]*)/([\w.-]+ )?")


@dataclass
class _Client:
    """A subscriber with a topic of its own, for the extras that it requests."""

    id: bytes
    extras: list[bytes]  # of b"frames" and b"registration"
    topic: str
    unacknowledged: deque[int] = field(default_factory=deque)  # message sizes

    def has_room(self, size: int) -> bool:
        count = len(self.unacknowledged)
        fits = count < _WINDOW_LENGTH and sum(self.unacknowledged) + size <= _WINDOW_BYTES
        return count < 2 or fits


class Publisher:
    """Thread-safe. A subscriber that falls behind loses messages, or if `lossless` is awaited."""

    def __init__(
        self,
        endpoint: str,
        rig: str,
        keys: ServerKeys | None,
        stop: threading.Event,
        lossless: bool = False,
        publish_images: PublishImages = "auto",
    ) -> None:
        options: dict[int, int] = {
            zmq.SNDHWM: _QUEUE_LENGTH,
            zmq.XPUB_NODROP: lossless,
            zmq.XPUB_MANUAL: 1,  # so that a subscriber to "" is not sent other clients' frames
            zmq.MAXMSGSIZE: 4096,  # subscribers send only handshakes and topics
            zmq.LINGER: -1 if lossless else round(_FLUSH_SECONDS * 1000),
        }
        self._listener = transport.Listener(zmq.XPUB, endpoint, keys, options)
        self._socket, self.endpoint = self._listener.socket, self._listener.endpoint
        is_private = transport.is_local_endpoint(self.endpoint) or keys is not None
        self.publishes_images = is_private if publish_images == "auto" else publish_images == "on"
        self._rig, self._stop, self._lossless = rig, stop, lossless
        self._lock = threading.RLock()
        self._prefixes: Counter[bytes] = Counter()  # subscriber counts
        self._clients: dict[bytes, _Client] = {}  # by prefix
        self._needs_status = self._offered_registration = self._is_finished = False
        self._sent_count, self._ack_time, self._next_preview_time = 0, 0.0, 0.0
        self.get_status: Callable[[], wire.StatusMessage] | None = None  # for new subscribers

    @property
    def needs_registration(self) -> bool:
        clients = self._list_clients()
        self._offered_registration = any(b"registration" in client.extras for client in clients)
        return self._offered_registration

    def has_subscriber(self, kind: str, explicit: bool = False) -> bool:
        """With `explicit`, a prefix shorter than the name of `kind` does not count."""
        topic = f"{kind}/{self._rig} ".encode()
        with self._lock:
            self._process_subscriptions()
            return any(
                topic.startswith(prefix) and len(prefix) >= explicit * len(kind)
                for prefix in self._prefixes
            )

    def wait_for_subscriber(self) -> None:
        def is_subscribed() -> bool:
            has_client = any(client.extras for client in self._list_clients())
            return has_client or self.has_subscriber(wire.MatchMessage.kind)

        while not is_subscribed() and not self._stop.wait(0.02):
            pass
        time.sleep(0.05)  # its other subscriptions arrive separately

    def write(self, message: wire.MatchMessage, pair: Pair) -> None:
        """Sends the plain matches first, so that extras never delay them."""
        plain = message if message.registration is None else replace(message, registration=None)
        self._send_parts([wire.encode(plain)])
        for client in self._list_clients():
            if client.extras:
                self._send_to_client(client, message, pair)
        if self.publishes_images and time.monotonic() >= self._next_preview_time:
            self._send_preview(message, pair)

    def send_status(self, status: wire.StatusMessage) -> None:
        """Never blocks."""
        self._try_send([wire.encode(status)])

    def send_final_status(self, status: wire.StatusMessage) -> None:
        with self._lock:
            self._is_finished = True
            for client in self._list_clients():
                client.unacknowledged.append(0)
        self._send_parts([wire.encode(status)])

    def close(self) -> None:
        """Flushes; if lossless, for as long as that takes or until told to stop."""
        if self._lossless and self._is_finished:
            self._ack_time = time.monotonic()
            self._wait_until(self._is_delivered)
        with self._lock:
            self._socket.close()
        flushing = threading.Thread(target=self._listener.close, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS + 0.1)
        if self._lossless:
            self._wait_until(lambda: not flushing.is_alive())

    def _is_delivered(self) -> bool:
        """Closing discards what a subscriber with a full queue has left in the kernel's buffers."""
        if not any(client.unacknowledged for client in self._list_clients()):
            return True
        is_idle = time.monotonic() - self._ack_time > _ACK_TIMEOUT_SECONDS
        return is_idle and self._sent_count < _SAFE_MESSAGE_COUNT

    def _send_to_client(self, client: _Client, message: wire.MatchMessage, pair: Pair) -> None:
        if b"registration" not in client.extras:
            message = replace(message, registration=None)
        elif not self._offered_registration:  # it subscribed while this pair was being matched
            return
        if b"frames" in client.extras and self.publishes_images:
            images = pair.visible.image, pair.thermal.image
            message = replace(message, visible_image=images[0], thermal_image=images[1])
        parts = wire.encode_parts(client.topic, message)
        size = sum(map(len, parts))

        def is_ready() -> bool:
            return all(other.has_room(size) for other in self._list_clients() if other is client)

        if self._lossless:
            self._wait_until(is_ready)
        with self._lock:
            if not client.has_room(size):
                return
            client.unacknowledged.append(size)
        self._send_parts(parts)

    def _send_preview(self, message: wire.MatchMessage, pair: Pair) -> None:
        if not self.has_subscriber(wire.PreviewMessage.kind, explicit=True):
            return
        start_time = time.monotonic()
        visible_jpeg, thermal_jpeg = (
            encode_jpeg(frame.image, _PREVIEW_MAX_SIDE) for frame in (pair.visible, pair.thermal)
        )
        values = sample_values(pair.thermal.image, message.thermal_xy).tobytes()
        preview = wire.PreviewMessage(
            message.rig, message.run_id, message.seq, visible_jpeg, thermal_jpeg, values
        )
        self._try_send([wire.encode(preview)])
        budget = (time.monotonic() - start_time) / _PREVIEW_TIME_FRACTION
        # Slightly early, or at 30 Hz a pair that jitter brought forward would be skipped.
        self._next_preview_time = start_time + max(budget, 0.9 / _PREVIEW_MAX_RATE)

    def _send_parts(self, parts: list[Any]) -> None:
        self._wait_until(lambda: self._try_send(parts))

    def _try_send(self, parts: list[Any]) -> bool:
        """Returns False only if lossless, when a subscriber's queue is full."""
        with self._lock, suppress(zmq.Again):
            self._process_subscriptions()
            if not self._socket.closed:
                if self._needs_status and self.get_status and not self._is_finished:
                    self._socket.send(wire.encode(self.get_status()), zmq.DONTWAIT)
                    self._needs_status = False
                self._socket.send_multipart(parts, zmq.DONTWAIT, copy=len(parts) == 1)
                self._sent_count += 1
            return True
        return False

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        log_time = time.monotonic() + _BLOCKED_LOG_SECONDS
        while not condition() and not self._stop.wait(_POLL_SECONDS):
            if time.monotonic() > log_time:
                log.info("waiting for a subscriber that is behind: a replay drops no pair")
                log_time += 60

    def _list_clients(self) -> list[_Client]:
        with self._lock:
            self._process_subscriptions()
            return list(self._clients.values())

    def _process_subscriptions(self) -> None:
        while not self._socket.closed and transport.has_input(self._socket):
            notice = self._socket.recv()
            if notice[:1] in (b"\0", b"\1"):
                self._apply_subscription(notice[1:], is_added=notice[:1] == b"\1")

    def _apply_subscription(self, prefix: bytes, is_added: bool) -> None:
        """Must directly follow the notice: the socket applies it to the peer that sent that."""
        if prefix.startswith(b"ack/"):
            for client in self._clients.values():
                if is_added and client.id == prefix[4:] and client.unacknowledged:
                    client.unacknowledged.popleft()
                    self._ack_time = time.monotonic()
            return
        match = _CLIENT_PREFIX.fullmatch(prefix)
        if not match and prefix.startswith(b"c"):  # it would match other clients' topics
            return
        for topic in [prefix] if prefix else _BROADCAST_KINDS:
            self._socket.set(zmq.SUBSCRIBE if is_added else zmq.UNSUBSCRIBE, topic)
        self._prefixes += Counter({prefix: 1 if is_added else -1})  # drops counts under 1
        if prefix not in self._prefixes:
            self._clients.pop(prefix, None)
        elif is_added and match and match[3] in (None, f"{self._rig} ".encode()):
            topic_name = f"{prefix.decode().rpartition('/')[0]}/{self._rig}"
            extras = match[2].split(b"+") if match[2] else []
            self._clients[prefix] = _Client(match[1], extras, topic_name)
        self._needs_status |= is_added and prefix.startswith(b"status")
