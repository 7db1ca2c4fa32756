"""`crossband match`."""

import json
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from crossband.cli.options import register_command
from crossband.daemon.settings import MatcherSettings
from crossband.destinations import check_output_path, stage_outputs
from crossband.errors import CrossbandError
from crossband.settings import argument, option

if TYPE_CHECKING:
    from crossband.frames import Pair
    from crossband.geometry import Calibration


class MatchSettings(MatcherSettings):
    visible: Path = argument(..., "An image, or a FLIR radiometric JPEG with both.", "VISIBLE")
    thermal: Path | None = argument(None, "An image.", "THERMAL")
    output: Path | None = option(None, "Write the matches as JSON.", "FILE", is_output=True)
    plot: Path | None = option(None, "Draw lines between the matches.", "FILE", is_output=True)
    overwrite: bool = option(False, "Replace those files.")


@register_command("match")
def match_images(settings: MatchSettings) -> None:
    """Align and match one pair of images. No calibration is needed."""
    from crossband.images import check_image_output_path, save_image

    paths = settings.list_output_paths()
    for path in paths:
        check_output_path(path, settings.overwrite)
    if settings.plot and not settings.plot.exists():
        check_image_output_path(settings.plot)
    pair = _read_pair(settings.visible, settings.thermal)

    from crossband.calib.online.per_pair import PerPairCalibrator
    from crossband.calib.overlay import draw_match_lines
    from crossband.daemon.pipeline import PairResult
    from crossband.daemon.service import build_message
    from crossband.documents import write_atomic
    from crossband.match_logs import encode_json_line
    from crossband.models.matching.matcher import Matcher

    matcher = Matcher(**settings.get_matcher_arguments())
    with closing(PerPairCalibrator(matcher)) as calibrator:
        start_ns, matches = time.monotonic_ns(), calibrator.match_pair(pair)
    if (calibration := calibrator.calibration) is None:
        raise CrossbandError(f"cannot align the pair: {calibrator.report.reason}")
    result = PairResult(
        pair, start_ns, matches, "ok" if len(matches) else "no_matches", "", calibration
    )
    identity = {"rig": "rig", "run_id": uuid4().hex[:16], "model_id": matcher.model_id}
    row = json.loads(encode_json_line(build_message(result, identity, 0, time.monotonic_ns())))
    row["homography"] = calibration.homography.tolist()
    with stage_outputs(*paths) as staged_paths:
        staged = dict(zip(paths, staged_paths, strict=True))
        if settings.output:
            write_atomic(staged[settings.output], json.dumps(row).encode() + b"\n")
        if settings.plot:
            save_image(staged[settings.plot], draw_match_lines(pair, matches))
    print(_format_transform(calibration))
    print(f"{len(matches)} matches")
    for path in paths:
        print(f"saved {path}")


def _read_pair(visible: Path, thermal: Path | None) -> "Pair":
    from crossband.daemon.sources.recordings.images import is_flir_jpeg
    from crossband.daemon.sources.recordings.opening import open_recording

    if thermal is None and visible.is_file() and not is_flir_jpeg(visible):
        raise CrossbandError(f"THERMAL is missing, and {visible} is no FLIR radiometric JPEG")
    recording = open_recording(None, visible, thermal) if thermal else open_recording(visible)
    if recording.length != 1 or (pair := next(iter(recording), None)) is None:
        raise CrossbandError(
            f"{visible} is not one image: for a directory or a video, use `crossband replay`"
        )
    return pair


def _format_transform(calibration: "Calibration") -> str:
    note = ", apart from lens distortion" * bool(calibration.distortion)
    rows = ("".join(f"{value:15.7g}" for value in row) for row in calibration.homography)
    return "\n".join([f"homography, visible to thermal pixels{note}:", *rows])
