"""The work of `crossband calibrate`: from sources and options to a calibration on disk."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crossband.calib.estimation.image_pairs import GrayPair, select_informative_pairs
from crossband.calib.estimation.time_offset import estimate_time_offset
from crossband.calib.formats import CalibrationFile, format_calibration, load_camera
from crossband.calib.formats.points_csv import read_points
from crossband.calib.methods.points import calibrate_from_points
from crossband.calib.overlay import draw_overlay
from crossband.calib.result import CalibrationError, CalibrationResult
from crossband.daemon.calibration.sampling import PairSample, sample_pairs
from crossband.destinations import stage_outputs
from crossband.documents import prefix_errors, write_atomic
from crossband.errors import CrossbandError
from crossband.frames import MODALITIES
from crossband.geometry import Calibration, Lens, Size
from crossband.images import save_image
from crossband.rig_settings import RigSettings, parse_integers

if TYPE_CHECKING:
    from crossband.calib.methods.automatic import AutomaticCalibrator

OVERLAY_PAIR_COUNT = 2
MAX_BOARD_CORNERS = 50  # along a side

log = logging.getLogger("crossband.calib")


@dataclass(frozen=True)
class JobResult:
    calibration: Calibration
    quality: dict[str, Any]
    pairs: list[GrayPair]  # empty if no sources were named

    @classmethod
    def from_result(cls, result: CalibrationResult, pairs: list[GrayPair]) -> "JobResult":
        return cls(result.calibration, result.quality.as_dict(), pairs)

    def save_files(self, path: Path, overlay_path: Path) -> None:
        """Replaces the calibration and, if there are pairs, the overlay: both or neither."""
        with stage_outputs(path, overlay_path) as (staged_path, staged_overlay_path):
            write_atomic(staged_path, format_calibration(self.calibration, self.quality).encode())
            if self.pairs:
                pairs = select_informative_pairs(self.pairs, OVERLAY_PAIR_COUNT) or self.pairs[:1]
                save_image(staged_overlay_path, draw_overlay(self.calibration, pairs))


@dataclass(frozen=True)
class CalibrationJob:
    """A rig's sources, and one method for each way to calibrate from them."""

    settings: RigSettings
    path: Path | None
    seconds: float
    lens_paths: tuple[Path | None, Path | None] = (None, None)
    device: str = "auto"
    weights: Path | None = None

    def calibrate_from_scene(self, baseline: float | None = None) -> JobResult:
        from crossband.calib.estimation.stereo import fit_pose_to_scene
        from crossband.calib.methods.rig import calibrate_rig

        if baseline and not all(self.lens_paths):
            raise CrossbandError("--baseline needs both --visible-lens and --thermal-lens")
        sample = self._sample_pairs(with_clip=True)
        pairs = sample.get_uniform_pairs()
        calibrator = self._create_calibrator(pairs)
        coarse = offset_ns = None
        if sample.clip.is_usable:
            coarse = calibrator.calibrate_unsynchronized(pairs)
            offset_ns = estimate_time_offset(sample.clip, coarse)
            if offset_ns is None:
                log.info("The time offset is left at 0: the motion does not show it")
            elif abs(offset_ns) > sample.clip.interval_ns / 2:  # the frames were paired wrongly
                pairs = self._sample_pairs(offset_ns).get_uniform_pairs()
        result = calibrate_rig(calibrator, pairs, coarse)
        calibration = result.calibration
        if baseline:
            calibration = fit_pose_to_scene(result.points, calibration, baseline)
        calibration = replace(calibration, time_offset_ns=offset_ns or 0)
        return JobResult(calibration, result.quality.as_dict(), pairs)

    def calibrate_from_checkerboard(
        self, board_size: str, square_size: float | None = None
    ) -> JobResult:
        from crossband.calib.methods.checkerboard import calibrate_from_checkerboard

        counts = parse_integers(board_size, 2)
        if not counts or not all(3 <= count <= MAX_BOARD_CORNERS for count in counts):
            raise CrossbandError(
                f"--checkerboard counts inner corners, 3 to {MAX_BOARD_CORNERS} each way, "
                f"as in 9x6; not {board_size!r}"
            )
        pairs = self._sample_pairs().get_uniform_pairs()
        calibrator = self._create_calibrator(pairs)
        result = calibrate_from_checkerboard(pairs, (counts[0], counts[1]), calibrator, square_size)
        return JobResult.from_result(result, pairs)

    def calibrate_from_points(self, path: Path) -> JobResult:
        points = read_points(path)
        visible_size, thermal_size = self._get_sizes()
        if visible_size is None or thermal_size is None:
            raise CrossbandError(
                "--points needs the images' sizes: name the sources, or give --visible-size and "
                "--thermal-size"
            )
        sizes = visible_size, thermal_size
        lenses = self._load_lenses(sizes)
        with prefix_errors(path):
            result = calibrate_from_points(
                points.visible_xy, points.thermal_xy, sizes, lenses, points.labels
            )
        if len(result.points) == 4:
            log.warning("Any four points fit exactly: add a fifth, so that an error would show")
        return JobResult.from_result(result, self._optional_pairs)

    def convert_file(self, file: CalibrationFile) -> JobResult:
        if any(self.lens_paths):
            raise CrossbandError("--visible-lens and --thermal-lens cannot go with --calibration")
        calibration, *others = file.get_candidates(*self._get_sizes())
        if pairs := self._optional_pairs:
            from crossband.calib.methods.rig import verify_file

            calibration = verify_file(self._create_calibrator(pairs), file, pairs)
        elif others:
            raise CalibrationError(file.describe_ambiguity(*calibration.sizes))
        return JobResult(calibration, {"method": "converted"}, pairs)

    def _sample_pairs(self, offset_ns: int = 0, with_clip: bool = False) -> PairSample:
        return sample_pairs(self.settings, self.path, self.seconds, offset_ns, with_clip)

    @cached_property
    def _optional_pairs(self) -> list[GrayPair]:
        has_sources = self.path or self.settings.visible or self.settings.thermal
        return self._sample_pairs().get_uniform_pairs() if has_sources else []

    def _get_sizes(self) -> tuple[Size | None, Size | None]:
        if self._optional_pairs:
            return self._optional_pairs[0].sizes
        return self.settings.get_size("visible"), self.settings.get_size("thermal")

    def _load_lenses(self, sizes: tuple[Size, Size]) -> tuple[Lens | None, Lens | None]:
        visible, thermal = map(_load_lens, MODALITIES, self.lens_paths, sizes)
        return visible, thermal

    def _create_calibrator(self, pairs: list[GrayPair]) -> "AutomaticCalibrator":
        # Imported here, so that fitting points needs no torch.
        from crossband.calib.methods.automatic import AutomaticCalibrator
        from crossband.models.matching.matcher import Matcher

        lenses = self._load_lenses(pairs[0].sizes)
        matcher = Matcher(device=self.device, weights=self.weights, threads=self.settings.threads)
        return AutomaticCalibrator.from_matcher(matcher, *lenses)


def _load_lens(modality: str, path: Path | None, size: Size) -> Lens | None:
    if path is None:
        return None
    camera = load_camera(path)
    if camera.size and camera.size != size:
        raise CrossbandError(
            f"{path} is for {camera.size[0]}x{camera.size[1]} images, "
            f"but the {modality} ones are {size[0]}x{size[1]}"
        )
    return camera.lens
