"""`crossband run`, `crossband replay` and `crossband register`."""

from pathlib import Path

from crossband.cli.options import register_command
from crossband.daemon.settings import DaemonSettings, RegisterSettings, ReplaySettings
from crossband.daemon.signals import Signals
from crossband.settings import CONFIG_HELP, argument


class RunSettings(DaemonSettings):
    config: Path | None = argument(None, CONFIG_HELP, "CONFIG.yaml")


@register_command("run")
def run_daemon(settings: RunSettings) -> None:
    """Match two live cameras. The newest pair wins, and drops are counted."""
    with Signals() as signals:
        from crossband.daemon.app import run_live

        run_live(settings, signals)


@register_command("replay")
def replay_recording(settings: ReplaySettings) -> None:
    """Match every pair of a recording, in order."""
    with Signals(stop_is_error=bool(settings.list_output_paths())) as signals:
        from crossband.daemon.app import run_replay

        run_replay(settings, signals)


@register_command("register")
def register_recording(settings: RegisterSettings) -> None:
    """Warp one camera's frames onto the other's, pixel by pixel, and save them losslessly."""
    with Signals(stop_is_error=True) as signals:
        from crossband.daemon.app import run_register

        run_register(settings, signals)
