"""Recordings and cameras made from the simulated rig."""

import threading
import time
from dataclasses import replace
from fractions import Fraction

import av
import cv2
import numpy as np

from crossband import FrameSender
from crossband.calib.formats import save_calibration
from crossband.geometry import Calibration, Lens
from crossband.geometry.stereo import Extrinsics
from crossband.simulation.rig import SimulatedRig

RIG = SimulatedRig(visible_size=(320, 240), thermal_size=(320, 240))
WALL_RIG = replace(RIG, parallax=0, thermal_shift=(6, 0))


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), image)
    return path


def write_image_recording(directory, count, rig=RIG):
    for number in range(count):
        write_image(directory / "visible" / f"{number}.png", rig.render_visible(number))
        write_image(directory / "thermal" / f"{number}.png", rig.render_thermal(number))
    return directory


def write_calibration(path, rig=RIG):
    save_calibration(rig.get_calibration(), path, overwrite=True)
    return path


def write_metric_recording(directory, count):
    """Returns the arguments of `replay` for a wall at 300 px * 0.1 m / 6 px = 5 m."""
    lens = Lens("radtan", (300, 300), (160, 120), (0, 0, 0, 0))
    extrinsics = Extrinsics(np.eye(3), np.array([0.1, 0, 0]))
    calibration = Calibration.from_stereo((lens, lens), extrinsics, ((320, 240),) * 2)
    save_calibration(calibration, directory / "stereo.yaml")
    recording = write_image_recording(directory / "recording", count, WALL_RIG)
    return recording, "--calibration", directory / "stereo.yaml"


def write_video(path, images, codec="ffv1", times_ms=None, options=None):
    """Writes 25 frames a second, unless `times_ms` gives the timestamps."""
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(codec, rate=25)
        stream.height, stream.width = images[0].shape[:2]
        layout = "bgr24" if images[0].ndim == 3 else {1: "gray", 2: "gray16le"}[images[0].itemsize]
        lossless = {"bgr24": "bgr0"}.get(layout, layout)
        stream.pix_fmt = {"ffv1": lossless, "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if times_ms is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, format=layout)
            frame.pts = index if times_ms is None else times_ms[index]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def compute_precision(rig, message):
    """The fraction of matches within 3 px of ground truth; `message` is a mapping of fields."""
    frames = message["visible_frame"], message["thermal_frame"]
    truth = rig.compute_true_thermal_xy(np.array(message["visible_xy"]), *frames)
    return np.mean(np.linalg.norm(truth - message["thermal_xy"], axis=1) < 3)


class CameraThread:
    """Calls `tick` with a frame number 15 times a second, on a thread, as a camera would."""

    def __init__(self):
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def _run(self):
        while not self._stop.wait(1 / 15 - time.time() % (1 / 15)):
            self.tick(round(time.time() * 15) % 100_000)
        self.close()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join()


class PushedRig(CameraThread):
    """Pushes both cameras. Replace `cameras[modality]` to inject a fault; None sends nothing."""

    def __init__(self, visible, thermal, rig=RIG, keys=()):
        super().__init__()
        self.arguments = "--visible", visible, "--thermal", thermal
        self.set_rig(rig)
        self.clock_errors_ns = {"visible": 0, "thermal": 0}
        self._endpoints, self._keys = {"visible": visible, "thermal": thermal}, keys
        self._senders = {}

    def set_rig(self, rig):
        self.cameras = {"visible": rig.render_visible, "thermal": rig.render_thermal}

    def tick(self, number):
        now_ns = time.time_ns()
        for modality, camera in self.cameras.items():
            if modality not in self._senders:
                self._senders[modality] = FrameSender(self._endpoints[modality], *self._keys)
            if camera:
                time_ns = now_ns + self.clock_errors_ns[modality]
                self._senders[modality].send(camera(number), time_ns, number)

    def close(self):
        for sender in self._senders.values():
            sender.close()
