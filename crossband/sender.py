"""Pushing frames to the daemon. Imports NumPy, pyzmq and msgpack only."""

import time
from typing import Any

import numpy as np
import zmq
from numpy.typing import NDArray

from crossband import transport, wire
from crossband.errors import CrossbandError
from crossband.keys import KeyFile
from crossband.limits import MAX_FRAME_BYTES

_CONNECT_TIMEOUT_MS = 500


class FrameSender:
    """One camera's frames, for `crossband run --thermal ENDPOINT` or `--visible ENDPOINT`.

    Args:
        endpoint: The daemon's `tcp://` or `ipc://` endpoint for this camera.
        server_key: The daemon's public key file, for an encrypted connection.
        client_key: This client's secret key file, given together with `server_key`.

    Raises:
        CrossbandError: The endpoint or a key file is invalid.
    """

    def __init__(
        self,
        endpoint: str,
        server_key: KeyFile | None = None,
        client_key: KeyFile | None = None,
    ) -> None:
        self._number = 0
        # Nothing is queued for an unreachable daemon, as it would be stale on arrival.
        options: dict[int, int] = {zmq.IMMEDIATE: 1, zmq.SNDHWM: 4, zmq.LINGER: _CONNECT_TIMEOUT_MS}
        self._connection = transport.Connection(zmq.PUSH, endpoint, server_key, client_key, options)
        self._socket = self._connection.socket
        self._socket.poll(_CONNECT_TIMEOUT_MS, zmq.POLLOUT)  # or the first frames would be lost

    def send(
        self, image: NDArray[Any], time_ns: int | None = None, number: int | None = None
    ) -> bool:
        """Sends one frame without blocking.

        Args:
            image: Gray, BGR or BGRA; uint8, uint16 or float.
            time_ns: The capture time, on any clock; by default, now.
            number: The frame number in match messages; by default, a count from 0.

        Returns:
            False if the frame was dropped, as the daemon is unreachable or its queue is full.

        Raises:
            CrossbandError: The image has an unsupported shape or type, or is too large.
        """
        time_ns = time.time_ns() if time_ns is None else int(time_ns)
        number = self._number if number is None else int(number)
        self._number = number + 1
        data = wire.encode_frame(np.asarray(image), number, time_ns)
        if len(data) > MAX_FRAME_BYTES:
            raise CrossbandError(
                f"image has {len(data):,} bytes, over the limit of {MAX_FRAME_BYTES >> 20} MiB"
            )
        try:
            self._socket.send(data, zmq.DONTWAIT, copy=False)
        except zmq.Again:
            is_sent = False
        else:
            is_sent = True
        self._connection.record_attempt(is_sent)
        return is_sent

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> "FrameSender":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
