"""One pair's preview and matches, as the page receives them."""

import time
from base64 import b64encode
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from crossband.calib.formats import format_calibration
from crossband.calib.methods.points import calibrate_from_points
from crossband.daemon.viewer.panels import draw_alignment_panels, draw_blend, make_panel
from crossband.daemon.viewer.status_fields import explain_missing_panels
from crossband.images import DisplayImage, decode_jpeg, encode_jpeg
from crossband.wire import MatchMessage, PreviewMessage


@dataclass(frozen=True)
class Snapshot:
    """Nothing is decoded or drawn until a page requests it."""

    matches: MatchMessage
    preview: PreviewMessage
    receive_time: float = field(default_factory=time.monotonic)

    @property
    def id(self) -> str:
        return f"{self.matches.run_id}-{self.matches.seq}"

    @cached_property
    def page_data(self) -> dict[str, Any]:
        matches, values = self.matches, self.preview.thermal_values
        positions = matches.position_xyz
        panels = draw_alignment_panels(matches, *self._panels) if matches.calibration else {}
        jpegs = {"visible": self.preview.visible_jpeg, "thermal": self.preview.thermal_jpeg}
        jpegs |= {name: encode_jpeg(panel) for name, panel in panels.items()}
        columns = {
            "visible": matches.visible_xy,
            "thermal": matches.thermal_xy,
            "score": matches.score,
            "track_id": matches.track_id,
            "thermal_value": None if values is None else np.frombuffer(values, "<f4"),
            "range": None if positions is None else np.linalg.norm(positions, axis=1),
        }
        return {
            "id": self.id,
            "run_id": matches.run_id,
            "rig": matches.rig,
            "sizes": {"visible": matches.visible_size, "thermal": matches.thermal_size},
            "images": {name: _to_data_url(jpeg) for name, jpeg in jpegs.items()},
            "placeholder": explain_missing_panels(matches),
            "matches": {name: column for name, column in columns.items() if column is not None},
        }

    def fit_points(self, visible_xy: ArrayLike, thermal_xy: ArrayLike) -> dict[str, Any]:
        """Calibrates from clicked points. Keeps the lenses and time offset, which they cannot show.

        Raises:
            CrossbandError: As `calibrate_from_points`.
        """
        sizes = self.matches.visible_size, self.matches.thermal_size
        previous = self.matches.calibration
        if previous and previous.sizes != sizes:
            previous = None
        distortion = previous.distortion if previous else None
        lenses = (distortion.visible, distortion.thermal) if distortion else (None, None)
        result = calibrate_from_points(visible_xy, thermal_xy, sizes, lenses)
        time_offset_ns = previous.time_offset_ns if previous else 0
        calibration = replace(result.calibration, time_offset_ns=time_offset_ns)
        return {
            "file": format_calibration(calibration, result.quality.as_dict()),
            "errors_px": result.leave_one_out_px,
            "blend": _to_data_url(encode_jpeg(draw_blend(*self._panels, calibration))),
        }

    @cached_property
    def _panels(self) -> tuple[DisplayImage, DisplayImage]:
        return (
            make_panel(decode_jpeg(self.preview.visible_jpeg), self.matches.visible_size),
            make_panel(decode_jpeg(self.preview.thermal_jpeg), self.matches.thermal_size),
        )


def _to_data_url(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + b64encode(jpeg).decode()
