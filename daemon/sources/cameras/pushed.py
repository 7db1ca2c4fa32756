"""Frames that a `FrameSender` pushes."""

import zmq

from crossband import transport, wire
from crossband.daemon.sources.cameras import Capture, Captures
from crossband.errors import CrossbandError
from crossband.keys import ServerKeys
from crossband.limits import MAX_FRAME_BYTES


class PushedCamera:
    format = "pushed frames"
    has_relative_timestamps = False

    def __init__(self, endpoint: str, keys: ServerKeys | None) -> None:
        limits: dict[int, int] = {zmq.MAXMSGSIZE: MAX_FRAME_BYTES, zmq.RCVHWM: 2}
        self._listener = transport.Listener(zmq.PULL, endpoint, keys, limits)

    def read_captures(self) -> Captures:
        socket = self._listener.socket
        while True:
            try:
                if socket.poll(200):
                    image, number, time_ns = wire.decode_frame(socket.recv(copy=False).buffer)
                    yield Capture(image, time_ns, number)
                else:
                    yield None
            except CrossbandError as error:
                yield error

    def close(self) -> None:
        self._listener.close()
