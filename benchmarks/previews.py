"""What previews cost the daemon: the simulated rig at full speed, with them on and off in turn."""

import subprocess
import sys
import time
from statistics import median
from tempfile import TemporaryDirectory

from crossband import Subscriber
from crossband.calib.formats import save_calibration
from crossband.simulation.rig import SimulatedRig

ROUNDS, SECONDS = 8, 1.0
RIGS = {
    "640x480 twice": SimulatedRig(),
    "3840x2160 beside 16-bit 640x512": SimulatedRig(0, (3840, 2160), (640, 512), thermal_bits=16),
}
# The daemon of `replay`, on frames that are in memory, so that nothing but it takes time.
DAEMON = """
import sys
from previews import RIGS
from crossband.daemon.sources import rigs
from crossband.cli.app import main

rig = RIGS[sys.argv.pop(1)]
frames = [(rig.render_visible(n), rig.render_thermal(n)) for n in range(4)]

class LoopedRig:
    visible, thermal = lambda n: frames[n % 4][0], lambda n: frames[n % 4][1]
    time_ns = rig.time_ns

rigs.SimulatedRig = lambda: LoopedRig
main()
"""


def measure_rates(subscriber, previews):
    """Pairs and previews a second."""
    subscriber.want_previews(previews)
    received = {"matches": [], "preview": [], "status": []}
    start = time.monotonic()
    while time.monotonic() < start + SECONDS:
        message = subscriber.recv_any()
        received[message.kind].append(message)
    first, last = received["matches"][1], received["matches"][-1]
    pairs = (last.seq - first.seq) * 1e9 / (last.sent_ns - first.sent_ns)
    return pairs, len(received["preview"]) / SECONDS


def measure_rig(name, directory):
    endpoint, calibration = f"ipc://{directory}/rig", f"{directory}/rig.yaml"
    save_calibration(RIGS[name].get_calibration(), calibration, overwrite=True)
    command = [sys.executable, "-c", DAEMON, name, "replay", "--rate", "0", "--metrics", "off"]
    command += ["--visible", "simulated", "--thermal", "simulated"]
    command += ["--publish", endpoint, "--calibration", calibration]
    daemon = subprocess.Popen(command, cwd=sys.path[0], stderr=subprocess.DEVNULL)
    try:
        with Subscriber(endpoint) as subscriber:
            assert all(subscriber.recv(60) for _ in range(30))
            rounds = [
                (measure_rates(subscriber, False), measure_rates(subscriber, True))
                for _ in range(ROUNDS)
            ]
    finally:
        daemon.kill()
        daemon.wait()
    without_previews, with_previews = (median(both[side][0] for both in rounds) for side in (0, 1))
    cost = median(1 - on[0] / off[0] for off, on in rounds)
    previews = median(on[1] for _, on in rounds)
    print(
        f"{name}: {without_previews:.0f} pairs a second; {with_previews:.0f} with "
        f"{previews:.0f} previews a second; median cost {cost:.1%}"
    )


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        for name in RIGS:
            measure_rig(name, directory)
