"""`crossband listen` and `crossband keys`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from crossband.cli.options import register_command
from crossband.daemon.settings import DEFAULT_ENDPOINT
from crossband.daemon.signals import interrupt_on_sigterm
from crossband.settings import Settings, argument, option

if TYPE_CHECKING:
    from crossband.client import Subscriber
    from crossband.wire import MatchMessage

_SILENCE_SECONDS = 3.0


class SubscriberSettings(Settings):
    endpoint: str = argument(DEFAULT_ENDPOINT, "A daemon's --publish.")
    rig: str | None = option(None, "Only this rig.", "NAME")
    server_key: Path | None = option(None, "The daemon's .key file.", "FILE")
    client_key: Path | None = option(None, "Your .key_secret file.", "FILE")

    def open_subscriber(self, **extras: bool) -> "Subscriber":
        from crossband.client import Subscriber

        return Subscriber(self.endpoint, self.rig, self.server_key, self.client_key, **extras)


class ListenSettings(SubscriberSettings):
    count: int | None = option(None, "Stop after this many pairs.", "N", (1, 10**15))
    as_json: bool = option(False, "Print JSON Lines, as --output.", flag="--json")
    frames: bool = option(False, "Include both frames in the JSON.")
    registration: bool = option(False, "Include the registration in the JSON.")


class KeysSettings(Settings):
    names: list[Path] = argument(..., "Such as keys/server and clients/robot.")


@register_command("listen")
def print_messages(settings: ListenSettings) -> None:
    """Print what a daemon publishes: matches on standard output, its state on standard error."""
    from crossband.match_logs import encode_json_line

    interrupt_on_sigterm()
    extras = {"frames": settings.frames, "registration": settings.registration}
    with settings.open_subscriber(**extras) as subscriber, suppress(KeyboardInterrupt):
        for message in islice(_receive_matches(subscriber, settings.endpoint), settings.count):
            line = encode_json_line(message).decode() if settings.as_json else None
            print(line or f"{format_matches(message)}\n", end="", flush=True)


@register_command("keys")
def create_keys(settings: KeysSettings) -> None:
    """Create CURVE key pairs: NAME.key to distribute, and NAME.key_secret to keep."""
    from crossband.keys import create_key_pair

    for name in settings.names:
        public_path, secret_path = create_key_pair(name)
        print(f"wrote {public_path} and {secret_path}")


def format_matches(message: "MatchMessage") -> str:
    text = f"{message.rig} #{message.seq}: {len(message.score)} matches"
    text += f", median score {median(message.score):.2f}" if len(message.score) else ""
    text += f", skew {message.skew_ns / 1e6:+.0f} ms, latency {message.latency_ns / 1e6:.0f} ms"
    return text if message.state == "ok" else f"{text} ({message.state})"


def _receive_matches(subscriber: "Subscriber", endpoint: str) -> Iterator["MatchMessage"]:
    """Yields matches until a replay ends, and prints each state change to standard error."""
    from crossband.wire import MatchMessage

    previous_state = ""
    waiting = "waiting", f"no messages from {endpoint}; check the endpoint, rig and keys"
    while True:
        message = subscriber.recv_any(_SILENCE_SECONDS)
        if isinstance(message, MatchMessage):
            yield message
            continue
        status = subscriber.status if message else None
        state, detail = (status.state, status.detail) if status else waiting
        if state != previous_state:
            print(": ".join(filter(None, (state, detail))), file=sys.stderr)
        previous_state = state
        if status and status.ends_replay:
            if subscriber.lost:
                print(f"{subscriber.lost} messages were lost in transit", file=sys.stderr)
            return
