"""`crossband probe`, `crossband record` and `crossband view`."""

import sys
from contextlib import closing, suppress
from pathlib import Path

from crossband.cli.commands.subscribing import SubscriberSettings
from crossband.cli.options import register_command
from crossband.daemon.signals import Signals, interrupt_on_sigterm
from crossband.rig_settings import RigSettings
from crossband.settings import argument, option

_MAX_SECONDS = 10**9


class ProbeSettings(RigSettings):
    seconds: float = option(3, "How long to measure.", "S", (0.2, _MAX_SECONDS))
    picture: Path | None = option(
        None, "[default: crossband-probe.png, replaced]", "FILE", is_output=True
    )

    def list_output_paths(self) -> list[Path]:
        return [self.picture or Path("crossband-probe.png")]


class RecordSettings(RigSettings):
    directory: Path = argument(..., "A new directory, which `replay` then takes.", is_output=True)
    seconds: float | None = option(None, "[default: until Ctrl-C]", "S", (0.1, _MAX_SECONDS))


class ViewSettings(SubscriberSettings):
    http: str = option("127.0.0.1:8757", "The address of the page.", "HOST:PORT")


@register_command("probe")
def probe_cameras(settings: ProbeSettings) -> None:
    """List the cameras, or show two sources' format, depth, true frame rate and skew."""
    from crossband import images
    from crossband.daemon.sources import probing

    if not (settings.visible or settings.thermal):
        print(probing.describe_devices())
        return
    if settings.picture:
        images.check_image_output_path(settings.picture)
    probe = probing.Probe(settings)
    probe.measure_sources(settings.seconds)
    print(probe.format_report(), flush=True)
    (path,) = settings.list_output_paths()
    images.save_image(path, images.draw_side_by_side(*probe.get_last_images()))
    print(f"saved an image of both as {path}")


@register_command("record")
def record_cameras(settings: RecordSettings) -> None:
    """Save every frame of both cameras, losslessly and with its capture time."""
    with Signals() as signals:
        from crossband.daemon.recording import record_rig

        record_rig(settings, settings.directory, settings.seconds, signals)


@register_command("view")
def serve_viewer(settings: ViewSettings) -> None:
    """Serve a web page with a daemon's live images, matches and status."""
    interrupt_on_sigterm()
    with suppress(KeyboardInterrupt):
        from crossband.daemon.viewer.server import ViewServer
        from crossband.daemon.viewer.stream_monitor import StreamMonitor

        keys = settings.server_key, settings.client_key
        with (
            closing(StreamMonitor(settings.endpoint, settings.rig, *keys)) as monitor,
            closing(ViewServer(settings.http, monitor)) as server,
        ):
            server.serve_in_background()
            if not server.is_private:
                print("warning: whoever reaches this port sees the cameras", file=sys.stderr)
            print(f"showing {settings.endpoint} at {server.origin}", flush=True)
            monitor.follow_stream()
