"""The settings of the matcher and of the daemon."""

import re
from pathlib import Path
from typing import Literal

from pydantic import field_validator

from crossband.errors import CrossbandError
from crossband.models.matching.config import DEFAULT_SEARCH_RADIUS, Preset, ScorerName, Spectrum
from crossband.rig_settings import CalibrationSettings, RigSettings
from crossband.settings import ConfigFileSettings, ThreadSettings, argument, option, setting

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5757"  # as in crossband.wire, which imports NumPy
DEFAULT_METRICS = "127.0.0.1:9757"
OFF = "off"
REGISTERED_LAYERS = "visible", "thermal", "confidence"

PublishImages = Literal["auto", "on", "off"]


class DeviceSettings(ThreadSettings):
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.", "NAME")


class NetworkSettings(ConfigFileSettings):
    """Selects the checkpoint."""

    scorer: ScorerName = setting("dense", "The network whose score accepts a match.")
    weights: Path | None = setting(None, "A checkpoint from `crossband train`.", "FILE")
    preset: Preset | None = setting(None, "The papers' pipeline and weights.")
    spectrum: Spectrum = setting("thermal", "The spectrum of the second camera.")


class MatcherSettings(NetworkSettings, DeviceSettings):
    """The keyword arguments of `Matcher`."""

    search_radius: int = setting(
        DEFAULT_SEARCH_RADIUS, "The search radius around the predicted position.", "PX"
    )
    threshold: float | None = setting(None, "The minimum score. [default: the model's own]", "X")

    def get_matcher_arguments(self) -> dict:
        return self.model_dump(include=set(MatcherSettings.list_fields("is_config_key")))


class PipelineSettings(MatcherSettings, CalibrationSettings, RigSettings):
    """Everything that determines the matches of a stream."""

    pin_calibration: bool = setting(False, "Keep the calibration even if the rig is bumped.")


class RecordingArgument(ConfigFileSettings):
    path: Path | None = argument(None, "A directory with both cameras, or a bag.", "PATH")


class PlaybackSettings(PipelineSettings, RecordingArgument):
    per_pair: bool = setting(False, "The pairs are independent: find a calibration for each.")


class RegisterSettings(PlaybackSettings):
    to: Literal["visible", "thermal"] = option("visible", "The camera whose pixels are kept.")
    output: Path = option(..., "A directory of images, or a .mkv file.", "PATH", is_output=True)
    overwrite: bool = option(False, "Replace the output if it exists.")

    @property
    def is_video(self) -> bool:
        return self.output.suffix.lower() == ".mkv"

    def list_output_paths(self) -> list[Path]:
        return [self.output] if self.is_video else [self.output / n for n in REGISTERED_LAYERS]


class DaemonSettings(PipelineSettings):
    tracking: Literal["on", "off"] = setting("on", "Follow points from pair to pair.")
    rig: str = setting("rig", "The name in this rig's topics and metrics.", "NAME")
    publish: str | None = setting(None, f"Or off. [default: {DEFAULT_ENDPOINT}]", "ENDPOINT")
    publish_images: PublishImages = setting(
        "auto", "Serve frames and previews; auto does on loopback, on ipc:// or with keys."
    )
    metrics: str | None = setting(None, f"Or off. [default: {DEFAULT_METRICS}]", "HOST:PORT")
    output: Path | None = setting(
        None, "Write the matches: .jsonl, or .mcap for ROS.", "FILE", is_output=True
    )
    output_frames: bool = setting(False, "Also write both frames there, losslessly.")
    output_registration: bool = setting(False, "Also write each pair's registration there.")
    overwrite: bool = setting(False, "Replace the output file if it exists.")
    log_format: Literal["plain", "json"] = setting("plain", "The format of standard error.")

    @field_validator("rig")
    @classmethod
    def validate_rig(cls, rig: str) -> str:
        if not re.fullmatch(r"[\w.-]{1,64}", rig, re.ASCII):
            raise CrossbandError(
                f"--rig must be up to 64 letters, digits, '.', '_' and '-', not {rig[:80]!r}"
            )
        return rig


class ReplaySettings(DaemonSettings, PlaybackSettings):
    """Its config keys are all that a config file may hold."""

    rate: float | None = setting(
        None, "1 is real time, 0 full speed. [default: 1 if it publishes]", "X", (0, 10_000)
    )
    wait_for_subscriber: bool = setting(False, "Start only once a subscriber connects.")
    render: Path | None = setting(
        None, "Write the view as a video, such as out.mp4.", "FILE", is_output=True
    )
