"""The HTTP server of the page, its updates, and calibration from clicked points."""

import re
from collections import deque
from http import HTTPStatus
from importlib.resources import files
from ipaddress import ip_address
from pathlib import PurePath
from typing import Any
from urllib.parse import parse_qs, urlsplit

import numpy as np
import orjson

from crossband import web
from crossband.calib.methods.points import OutlierPointError
from crossband.daemon.viewer import page
from crossband.daemon.viewer.panels import MIN_SCORE, SCORE_COLORS, TITLES
from crossband.daemon.viewer.snapshot import Snapshot
from crossband.daemon.viewer.stream_monitor import StreamMonitor
from crossband.documents import MAX_DOCUMENT_BYTES, StrictModel, parse_config
from crossband.errors import CrossbandError

_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_LAYOUT = {"titles": TITLES, "min_score": MIN_SCORE, "colors": SCORE_COLORS[:, ::-1].tolist()}
_SECURITY_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"
_LOOPBACK_HOST = re.compile(r"(localhost|[\d.]+|\[[\da-f:]+\])(:\d+)?", re.IGNORECASE)


class _ClickedPoints(StrictModel):
    still_id: str
    visible_xy: list[tuple[float, float]]
    thermal_xy: list[tuple[float, float]]


class ViewServer(web.Server):
    def __init__(self, address: str, monitor: StreamMonitor) -> None:
        super().__init__(address, _Handler, "--http", "the page")
        self.monitor = monitor
        self.is_private = ip_address(self.socket.getsockname()[0]).is_loopback
        self.stills: deque[Snapshot] = deque(maxlen=8)  # those that pages are clicking on
        self.page_files = {
            f"/{file.name}": file
            for file in files(page).iterdir()
            if PurePath(file.name).suffix in _CONTENT_TYPES
        }
        self.page_files["/"] = self.page_files["/index.html"]


class _Handler(web.Handler):
    server: ViewServer

    def parse_request(self) -> bool:
        """Checks Host, as a web site could rebind its name to loopback and watch the cameras."""
        if not super().parse_request():
            return False
        if self.server.is_private and not _LOOPBACK_HOST.fullmatch(self.headers.get("Host", "")):
            self.send_error(HTTPStatus.FORBIDDEN, explain=f"Open {self.server.origin}")
            return False
        return True

    def end_headers(self) -> None:
        self.send_header("Content-Security-Policy", _SECURITY_POLICY)
        self.send_header("Cache-Control", "no-store")
        super().end_headers()

    def do_GET(self) -> None:
        if file := self.server.page_files.get(urlsplit(self.path).path):
            content_type = f"{_CONTENT_TYPES[PurePath(file.name).suffix]}; charset=utf-8"
            self.send_body(HTTPStatus.OK, content_type, file.read_bytes())
        else:
            self._handle_api_request()

    def do_POST(self) -> None:
        self._handle_api_request()

    def _handle_api_request(self) -> None:
        routes = {
            ("GET", "/layout"): lambda: _LAYOUT,
            ("GET", "/update"): self._get_update,
            ("GET", "/still"): self._get_still,
            ("POST", "/calibration"): self._fit_points,
        }
        if not (route := routes.get((self.command, urlsplit(self.path).path))):
            return self.send_error(HTTPStatus.NOT_FOUND)
        try:
            code, response = HTTPStatus.OK, route()
        except CrossbandError as error:
            index = error.point_index if isinstance(error, OutlierPointError) else None
            code, response = HTTPStatus.UNPROCESSABLE_ENTITY, {"error": str(error), "index": index}
        body = orjson.dumps(response, np.ndarray.tolist, orjson.OPT_SERIALIZE_NUMPY)
        self.send_body(code, "application/json", body)

    def _get_update(self) -> dict[str, Any]:
        query = parse_qs(urlsplit(self.path).query, keep_blank_values=True)
        return self.server.monitor.get_update(query["shown"][0] if "shown" in query else None)

    def _get_still(self) -> dict[str, Any]:
        if not (snapshot := self.server.monitor.snapshot):
            raise CrossbandError("there is no frame to click on yet")
        if not any(still is snapshot for still in list(self.server.stills)):
            self.server.stills.append(snapshot)
        return snapshot.page_data

    def _fit_points(self) -> dict[str, Any]:
        points = parse_config(_ClickedPoints, self._read_json_body())
        if len(points.visible_xy) != len(points.thermal_xy) or not points.visible_xy:
            raise CrossbandError("each visible point needs its thermal point")
        for still in list(self.server.stills):
            if still.id == points.still_id:
                return still.fit_points(points.visible_xy, points.thermal_xy)
        raise CrossbandError("this frame has expired: press New frame")

    def _read_json_body(self) -> Any:
        length = self.headers.get("Content-Length", "")[:20]
        if not length.isdecimal() or int(length) > MAX_DOCUMENT_BYTES:
            raise CrossbandError(f"Content-Length must be at most {MAX_DOCUMENT_BYTES:,}")
        try:
            return orjson.loads(self.rfile.read(int(length)))
        except ValueError:
            raise CrossbandError("the request is not JSON") from None
