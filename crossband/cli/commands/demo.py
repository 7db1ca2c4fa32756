"""`crossband demo`: a daemon on the simulated rig, and a subscriber that has the ground truth."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from crossband.cli.commands.subscribing import format_matches
from crossband.cli.options import register_command
from crossband.daemon.settings import OFF
from crossband.daemon.signals import interrupt_on_sigterm
from crossband.errors import CrossbandError
from crossband.rig_settings import SIMULATED
from crossband.settings import Settings, option

if TYPE_CHECKING:
    from crossband.wire import MatchMessage

_PRINT_INTERVAL = 10  # pairs


class DemoSettings(Settings):
    seconds: float = option(4, "How long to run.", "S", (0.1, 10**6))
    output: Path | None = option(
        None, "The image. [default: crossband-demo.png, replaced]", "FILE", is_output=True
    )


@register_command("demo")
def run_demo(settings: DemoSettings) -> None:
    """Run the daemon on a simulated rig, and compare what a subscriber gets with ground truth."""
    import numpy as np

    from crossband import images
    from crossband.simulation.rig import SimulatedRig

    def format_errors(errors: np.ndarray) -> str:
        precision = np.mean(errors < 3)
        return f"true error {np.median(errors):.2f} px (median), {precision:.0%} within 3 px"

    if settings.output:
        images.check_image_output_path(settings.output)
    rig, errors_px, last = SimulatedRig(), [], None
    interrupt_on_sigterm()
    with _start_daemon(settings.seconds) as messages, suppress(KeyboardInterrupt):
        for index, message in enumerate(messages):
            if not len(message.score):
                continue
            last, frame_numbers = message, (message.visible_frame, message.thermal_frame)
            true_xy = rig.compute_true_thermal_xy(message.visible_xy, *frame_numbers)
            distances = np.linalg.norm(message.thermal_xy - true_xy, axis=1)
            errors_px.append(np.nan_to_num(distances, nan=np.inf))  # occluded points are wrong
            if index % _PRINT_INTERVAL == 0:
                print(f"{format_matches(message)}; {format_errors(errors_px[-1])}", flush=True)
        if last is None:
            raise CrossbandError(f"the daemon published no matches in {settings.seconds} s")
    if last:
        print(f"over {len(errors_px)} pairs: {format_errors(np.concatenate(errors_px))}")
        frames = rig.render_visible(last.visible_frame), rig.render_thermal(last.thermal_frame)
        path = settings.output or Path("crossband-demo.png")
        images.save_image(path, images.draw_side_by_side(*frames, last.visible_xy, last.thermal_xy))
        print(f"saved an image of the last pair's matches as {path}")


@contextmanager
def _start_daemon(seconds: float) -> Iterator[Iterator["MatchMessage"]]:
    """Gives the daemon's messages, for `seconds` from the first one."""
    from crossband.client import Subscriber

    def receive_messages() -> Iterator["MatchMessage"]:
        deadline = None
        while daemon.poll() is None and (deadline is None or time.monotonic() < deadline):
            if message := subscriber.recv(timeout=0.2):
                deadline = deadline or time.monotonic() + seconds
                yield message

    with TemporaryDirectory() as directory:
        endpoint = f"ipc://{directory}/demo"
        command = [sys.executable, "-m", "crossband", "run", "--rig", "demo", "--metrics", OFF]
        command += ["--visible", SIMULATED, "--thermal", SIMULATED, "--publish", endpoint]
        # The pipe keeps the daemon's progress line off this terminal.
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
            try:
                with Subscriber(endpoint) as subscriber:
                    yield receive_messages()
            finally:
                daemon.terminate()
                for line in daemon.communicate()[1].splitlines():
                    print(f"daemon: {line}", file=sys.stderr)
