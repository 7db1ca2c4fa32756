"""The settings that describe two cameras. Each field is both a flag and a config key."""

from pathlib import Path
from typing import Any, Literal

from crossband.errors import CrossbandError
from crossband.settings import ConfigFileSettings, ThreadSettings, setting

CameraKind = Literal["auto", "boson", "lepton", "infiray", "topdon", "plain"]
Rotation = Literal["0", "90", "180", "270"]
Flip = Literal["horizontal", "vertical"]
Direction = Literal["visible-to-thermal", "thermal-to-visible"]

SIMULATED = "simulated"
_SOURCE = "A camera, a URL, a tcp:// or ipc:// endpoint, a video, a directory or a bag topic."
_HOUR_MS = 3_600_000


class SourceSettings(ThreadSettings):
    """What is needed to read and pair two sources; every command that opens a recording has it."""

    visible: str | None = setting(None, _SOURCE, "SRC")
    thermal: str | None = setting(None, "The same, for the thermal camera.", "SRC")
    visible_offset_ms: float = setting(0.0, "Added to capture times.", "MS", (-_HOUR_MS, _HOUR_MS))
    thermal_offset_ms: float = setting(0.0, "Likewise.", "MS", (-_HOUR_MS, _HOUR_MS))
    max_skew_ms: float | None = setting(
        None, "The maximum skew of a pair. [default: by frame rate]", "MS", (0.001, 9999)
    )
    visible_fps: float | None = setting(
        None, "The frame rate of a USB camera or a TIFF stack. [default: 30]", "FPS", (0.01, 1000)
    )
    thermal_fps: float | None = setting(None, "Likewise.", "FPS", (0.01, 1000))
    thermal_camera: CameraKind = setting(
        "auto", "The kind of thermal camera; plain leaves its frames unchanged."
    )

    def get_camera_setting(self, modality: str, name: str) -> Any:
        """Returns one camera's setting, such as `get_camera_setting("thermal", "crop")`."""
        return getattr(self, f"{modality}_{name}")

    def get_offset_ns(self, modality: str) -> int:
        return round(self.get_camera_setting(modality, "offset_ms") * 1e6)

    @property
    def max_skew_ns(self) -> int | None:
        return round(self.max_skew_ms * 1e6) if self.max_skew_ms else None


class RigSettings(SourceSettings):
    visible_size: str | None = setting(None, "The size to request from a USB camera.", "WxH")
    thermal_size: str | None = setting(None, "Likewise.", "WxH")
    visible_crop: str | None = setting(None, "Use only this box, in original pixels.", "X,Y,W,H")
    thermal_crop: str | None = setting(None, "Likewise.", "X,Y,W,H")
    visible_mask: list[str] = setting([], "Ignore a box, or an image's black.", "X,Y,W,H|FILE")
    thermal_mask: list[str] = setting([], "Likewise; both can be repeated.", "X,Y,W,H|FILE")
    visible_rotation: Rotation = setting("0", "Degrees clockwise that turn the image upright.")
    thermal_rotation: Rotation = setting("0", "Likewise.")
    visible_flip: Flip | None = setting(None, "The flip that undoes a mirror, after the rotation.")
    thermal_flip: Flip | None = setting(None, "Likewise.")
    server_key: Path | None = setting(None, "Encrypt with this .key_secret file.", "FILE")
    allow_clients: Path | None = setting(None, "Admit only this directory's .key files.", "DIR")

    def get_size(self, modality: str) -> tuple[int, int] | None:
        if (text := self.get_camera_setting(modality, "size")) is None:
            return None
        if not (size := parse_integers(text, 2)):
            raise CrossbandError(f"--{modality}-size must be like 1280x720, not {text!r}")
        return size[0], size[1]


class CalibrationSettings(ConfigFileSettings):
    """A calibration file, and what a third-party format may leave unstated."""

    calibration: Path | None = setting(None, "The rig's calibration file.", "FILE")
    working_distance: float | None = setting(
        None, "The scene's distance, for a Kalibr or stereo file.", "METERS", (0.001, 10**9)
    )
    calibration_direction: Direction | None = setting(
        None, "The direction of a bare matrix. [default: inferred from the frames]"
    )


def parse_integers(text: str, count: int) -> tuple[int, ...] | None:
    """The numbers in "640x512" or "0, 0, 80, 20"; None if it is something else."""
    parts = text.lower().replace("x", " ").replace(",", " ").split()
    if len(parts) == count and all(part.isdecimal() and len(part) < 6 for part in parts):
        return tuple(map(int, parts))
    return None
