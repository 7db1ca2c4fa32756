"""ZeroMQ sockets with limits, CURVE, reconnection and exclusive ipc endpoints."""

import errno
import ipaddress
import socket as unix
import sys
import time
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from uuid import uuid4

import zmq

from crossband.errors import CrossbandError
from crossband.keys import KeyFile, ServerKeys, read_key, read_key_pair

_RECONNECT_SECONDS = 5.0


class Listener:
    """A bound socket with its context, authenticator and lock, all released by `close`."""

    def __init__(
        self, socket_type: int, endpoint: str, keys: ServerKeys | None, options: dict[int, int]
    ) -> None:
        with ExitStack() as stack:
            context = zmq.Context()
            stack.callback(context.term)
            self.socket = stack.enter_context(
                _create_socket(context, socket_type, endpoint, options)
            )
            if keys:
                _enable_curve(self.socket, keys, stack)
            if endpoint.startswith("ipc://") and not endpoint.startswith("ipc://@"):
                _lock_ipc_path(Path(endpoint.removeprefix("ipc://")), stack)
            try:
                self.socket.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))
            except zmq.ZMQError as error:
                raise _build_endpoint_error("listen on", endpoint, error) from None
            self.endpoint = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Blocks for the socket's LINGER while messages are unsent."""
        self._stack.close()


class Connection:
    """A socket that connects in the background, and again whenever the daemon restarts."""

    def __init__(
        self,
        socket_type: int,
        endpoint: str,
        server_key: KeyFile | None,
        client_key: KeyFile | None,
        options: dict[int, int],
    ) -> None:
        if (server_key is None) != (client_key is None):
            raise CrossbandError("server_key and client_key work only together")
        with ExitStack() as stack:
            self.socket = socket = _create_socket(
                zmq.Context.instance(), socket_type, endpoint, options
            )
            stack.enter_context(socket)
            if server_key and client_key:
                socket.curve_serverkey = read_key(Path(server_key))[0]
                socket.curve_publickey, socket.curve_secretkey = read_key_pair(Path(client_key))
            try:
                socket.connect(endpoint)
            except zmq.ZMQError as error:
                raise _build_endpoint_error("connect to", endpoint, error) from None
            stack.pop_all()
        self._endpoint, self._idle_seconds, self._attempt_time = endpoint, 0.0, time.monotonic()

    def record_attempt(self, succeeded: bool) -> None:
        """Records a send or receive, and reconnects if none has succeeded for some seconds.

        ZeroMQ never reconnects to a peer that refused its key or sent an oversized message.
        """
        now = time.monotonic()
        # A long gap, as when this process was suspended, says nothing of the peer.
        self._idle_seconds = (
            0 if succeeded else self._idle_seconds + min(now - self._attempt_time, 1)
        )
        self._attempt_time = now
        if self._idle_seconds > _RECONNECT_SECONDS:
            self._idle_seconds = 0
            with suppress(zmq.ZMQError):  # ZeroMQ may have removed the endpoint already
                self.socket.disconnect(self._endpoint)
            self.socket.connect(self._endpoint)


class DisconnectMonitor:
    """Tells whether a socket's peer has closed the connection."""

    def __init__(self, socket: zmq.Socket) -> None:
        endpoint = f"inproc://monitor-{uuid4().hex}"
        socket.monitor(endpoint, zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED)
        # ZeroMQ's I/O thread blocks on an event that it cannot deliver, so the queue is unbounded
        # and is closed only after monitoring stops, even if the owner is only garbage-collected.
        self._events = _create_socket(socket.context, zmq.PAIR, endpoint, {zmq.RCVHWM: 0})
        self._events.connect(endpoint)
        self.close = weakref.finalize(self, _stop_monitoring, socket, self._events)
        self._is_disconnected = False

    def check_disconnected(self) -> bool:
        """If True, everything that arrived from that peer is in the socket's queue already."""
        while has_input(self._events):
            event = int.from_bytes(self._events.recv_multipart()[0][:2], sys.byteorder)
            self._is_disconnected = event == zmq.EVENT_DISCONNECTED
        return self._is_disconnected


def is_local_endpoint(endpoint: str) -> bool:
    """Whether only this machine can connect to `endpoint`, as a `Listener` has resolved it."""
    scheme, _, address = endpoint.partition("://")
    if scheme != "tcp":
        return scheme in ("ipc", "inproc")
    return ipaddress.ip_address(address.rpartition(":")[0].strip("[]")).is_loopback


def has_input(socket: zmq.Socket) -> bool:
    """As `socket.poll(0)`, in a tenth of the time."""
    return bool(int(socket.get(zmq.EVENTS)) & int(zmq.POLLIN))


def _stop_monitoring(socket: zmq.Socket, events: zmq.Socket) -> None:
    if not socket.closed:
        socket.monitor(None, 0)
    events.close()


def _create_socket(
    context: zmq.Context, socket_type: int, endpoint: str, options: dict[int, int]
) -> zmq.Socket:
    # Keep-alives detect a peer that lost power without closing the connection.
    defaults: dict[int, int] = {
        zmq.LINGER: 0,
        zmq.IPV6: "[" in endpoint,  # if always on, "localhost" would resolve to ::1
        zmq.TCP_KEEPALIVE: 1,
        zmq.TCP_KEEPALIVE_IDLE: 2,
        zmq.TCP_KEEPALIVE_INTVL: 1,
        zmq.TCP_KEEPALIVE_CNT: 5,
    }
    socket = context.socket(socket_type)
    for option, value in {**defaults, **options}.items():
        socket.set(option, value)
    return socket


def _enable_curve(socket: zmq.Socket, keys: ServerKeys, stack: ExitStack) -> None:
    """Without an authenticator, CURVE admits anyone who knows the server's public key."""
    from zmq.auth.thread import ThreadAuthenticator

    authenticator = ThreadAuthenticator(socket.context)
    authenticator.start()
    stack.callback(authenticator.stop)
    authenticator.configure_curve_callback(credentials_provider=keys)
    socket.curve_publickey, socket.curve_secretkey = keys.public, keys.secret
    socket.curve_server = True


def _lock_ipc_path(path: Path, stack: ExitStack) -> None:
    """ZeroMQ deletes whatever is at an ipc path, be it another daemon's socket or a document."""
    import fcntl

    if path.exists() and not path.is_socket():
        raise CrossbandError(f"cannot listen on ipc://{path}: the path exists and is not a socket")
    try:
        lock = stack.enter_context(Path(f"{path}.lock").open("a"))  # noqa: SIM115
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with unix.socket(unix.AF_UNIX) as probe:
            is_in_use = probe.connect_ex(str(path)) == 0
    except BlockingIOError:
        is_in_use = True
    except OSError as error:
        raise CrossbandError(f"cannot listen on ipc://{path}: {error.strerror or error}") from None
    if is_in_use:
        raise CrossbandError(f"cannot listen on ipc://{path}: address already in use")


def _build_endpoint_error(action: str, endpoint: str, error: zmq.ZMQError) -> CrossbandError:
    cause = zmq.strerror(error.errno or 0).lower()
    if error.errno in (errno.EINVAL, errno.EPROTONOSUPPORT, errno.ENODEV):
        cause = "expected an endpoint such as tcp://127.0.0.1:5757 or ipc:///tmp/rig"
    return CrossbandError(f"cannot {action} {endpoint}: {cause}")
