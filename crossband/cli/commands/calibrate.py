"""`crossband calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING

from crossband.cli.options import register_command
from crossband.daemon.settings import DeviceSettings, RecordingArgument
from crossband.destinations import check_output_path
from crossband.errors import CrossbandError
from crossband.models.matching.config import ScorerName
from crossband.rig_settings import CalibrationSettings, RigSettings
from crossband.settings import option, setting

if TYPE_CHECKING:
    from crossband.daemon.calibration.job import JobResult


class CalibrateSettings(DeviceSettings, CalibrationSettings, RigSettings, RecordingArgument):
    output: Path = option(Path("rig.yaml"), "The calibration to write.", "FILE", is_output=True)
    overlay: Path | None = option(
        None, "The before-and-after image. [default: OUTPUT-overlay.png]", "FILE", is_output=True
    )
    overwrite: bool = option(False, "Replace those files.")
    seconds: float = option(8, "How much video to use.", "S", (0.1, 3600))
    points: Path | None = option(
        None, "Fit these: visible_x, visible_y, thermal_x, thermal_y.", "CSV"
    )
    checkerboard: str | None = option(None, "Use a board with these inner corners.", "COLSxROWS")
    square_size: float | None = option(
        None, "The board's square, for a metric calibration.", "METERS", (1e-6, 1e6)
    )
    baseline: float | None = option(
        None,
        "The cameras' distance, for a metric calibration with both lenses.",
        "METERS",
        (1e-6, 1e6),
    )
    # Not a config key here: the config's calibration is the one that this command replaces.
    calibration: Path | None = option(
        None, "Convert an OpenCV, Kalibr or bare matrix file.", "FILE"
    )
    visible_lens: Path | None = option(None, "A known lens: ROS camera_info, or OpenCV's.", "FILE")
    thermal_lens: Path | None = option(None, "Likewise.", "FILE")
    weights: Path | None = setting(None, "A dense checkpoint of your own.", "FILE")
    scorer: ScorerName = setting("dense", "The network of --weights; only dense ones are used.")

    @property
    def overlay_path(self) -> Path:
        return self.overlay or self.output.parent / f"{self.output.stem}-overlay.png"

    def list_output_paths(self) -> list[Path]:
        return [self.output, self.overlay_path]


@register_command("calibrate")
def calibrate_rig(settings: CalibrateSettings) -> None:
    """Find how the two cameras are aligned, from whatever they see."""
    methods = settings.points, settings.checkerboard, settings.calibration, settings.baseline
    if sum(method is not None for method in methods) > 1:
        raise CrossbandError(
            "give only one of --points, --checkerboard, --calibration and --baseline"
        )
    if settings.square_size and not settings.checkerboard:
        raise CrossbandError("--square-size needs --checkerboard, as in --checkerboard 9x6")
    from crossband.calib.formats import read_calibration_file
    from crossband.daemon.calibration.job import CalibrationJob
    from crossband.daemon.logs import set_up_logging
    from crossband.images import check_image_output_path

    set_up_logging()
    output, overlay = settings.output, settings.overlay_path
    for path in (output, overlay):
        check_output_path(path, settings.overwrite)
    if not overlay.exists():
        check_image_output_path(overlay)
    lens_paths = settings.visible_lens, settings.thermal_lens
    weights = settings.weights if settings.scorer == "dense" else None
    job = CalibrationJob(
        settings, settings.path, settings.seconds, lens_paths, settings.device, weights
    )
    if settings.points is not None:
        result = job.calibrate_from_points(settings.points)
    elif settings.checkerboard is not None:
        result = job.calibrate_from_checkerboard(settings.checkerboard, settings.square_size)
    elif settings.calibration is not None:
        file = read_calibration_file(
            settings.calibration, settings.working_distance, settings.calibration_direction
        )
        result = job.convert_file(file)
    else:
        result = job.calibrate_from_scene(settings.baseline)
    result.save_files(output, overlay)
    print(_format_summary(result))
    print(f"saved {output}" + f"; check the overlay in {overlay}" * bool(result.pairs))


def _format_summary(result: "JobResult") -> str:
    calibration, quality = result.calibration, result.quality
    lines = [f"calibration {calibration.id} ({quality['method']})"]
    if "points" in quality:
        lines.append(
            "  residual {residual_px:.2f} thermal px, coverage {coverage:.0%}, "
            "from {points} points in {frames} pair(s)".format(**quality)
        )
    if calibration.distortion:
        lines.append("  with lens distortion")
    if calibration.extrinsics:
        lines.append(f"  metric, with a baseline of {calibration.extrinsics.baseline:.4g}")
    elif calibration.epipole is not None:
        lines.append("  with the epipole")
    if calibration.time_offset_ns:
        lines.append(f"  time offset {calibration.time_offset_ns / 1e6:+.0f} ms, added to thermal")
    return "\n".join(lines)
