"""Simulated cameras behind a real RTSP server."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import av
from processes import find_free_port
from synthetic_video import RIG, CameraThread

MEDIAMTX = shutil.which("mediamtx") or shutil.which("mediamtx", path=Path(sys.prefix) / "tools/bin")
PASSWORD = "s3cret-pw"
CONFIG = """
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: false
hls: false
webrtc: false
srt: false
authInternalUsers:
  - {{user: admin, pass: {password}, permissions: [{{action: publish}}, {{action: read}}]}}
paths: {{all_others: {{}}}}
"""


class RtspRig(CameraThread):
    """A server, and both cameras publishing H.264 to it whenever it is up."""

    def __init__(self, directory):
        super().__init__()
        port = find_free_port()
        self.urls = {
            s: f"rtsp://admin:{PASSWORD}@127.0.0.1:{port}/{s}" for s in ("visible", "thermal")
        }
        self.arguments = "--visible", self.urls["visible"], "--thermal", self.urls["thermal"]
        self.cameras = {"visible": RIG.render_visible, "thermal": RIG.render_thermal}
        self.server, self._outputs, self._config = None, {}, directory / "mediamtx.yml"
        self._config.write_text(CONFIG.format(port=port, password=PASSWORD))

    def start_server(self):
        self.server = subprocess.Popen([MEDIAMTX, self._config], stdout=subprocess.DEVNULL)

    def kill_server(self):
        self.server.kill()
        self.server.wait()

    def tick(self, number):
        for modality, camera in self.cameras.items():
            try:
                if camera:
                    self._publish(modality, camera(number), number)
            except av.FFmpegError:
                self._hang_up(modality)

    def _publish(self, modality, image, number):
        if modality not in self._outputs:
            options = {"rtsp_transport": "tcp", "timeout": "1000000"}
            output = av.open(self.urls[modality], "w", "rtsp", options)
            encoding = {"preset": "ultrafast", "tune": "zerolatency", "g": "8", "crf": "18"}
            stream = output.add_stream("libx264", 15, encoding)
            stream.height, stream.width = image.shape[:2]
            self._outputs[modality] = output, number
        output, first = self._outputs[modality]
        frame = av.VideoFrame.from_ndarray(image, "bgr24" if image.ndim == 3 else "gray")
        frame.pts = number - first
        output.mux(output.streams[0].encode(frame))

    def _hang_up(self, modality):
        with suppress(av.FFmpegError, KeyError):
            self._outputs.pop(modality)[0].close()

    def close(self):
        if self.server:
            self.kill_server()
        for modality in self.cameras:
            self._hang_up(modality)
