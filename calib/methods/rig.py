"""Calibrates one rig from its pairs, and checks that they, or a given file, agree with it."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from crossband.calib.estimation.candidates import COARSE_SIDE, MIN_SUPPORT, VERIFICATION_PAIR_COUNT
from crossband.calib.estimation.correspondences import PARALLAX_MARGIN, get_tolerance
from crossband.calib.estimation.image_pairs import GrayPair, select_informative_pairs
from crossband.calib.formats import CalibrationFile
from crossband.calib.methods.automatic import (
    FIT_PAIR_COUNT,
    MIN_INLIERS,
    AutomaticCalibrator,
)
from crossband.calib.result import CalibrationError, CalibrationResult
from crossband.errors import CrossbandError
from crossband.frames import Image
from crossband.geometry import Calibration
from crossband.models.matching.matcher import Matcher
from crossband.models.matching.preprocessing import validate_image

MIN_AGREEING_FRACTION = 0.7  # of the pairs
MAX_FILE_ERROR = 8  # tolerances: the default search radius
_MAX_REALIGNED_PAIRS = 3  # that are searched for an alignment of their own
_MIN_SUPPORT_RATIO = 1.1  # of a file's best interpretation over any that differs from it

log = logging.getLogger("crossband.calib")


def estimate_calibration(
    pairs: Iterable[tuple[Image, Image]], matcher: Matcher | None = None
) -> Calibration:
    """Finds how a rig's two cameras are aligned, from whatever they see.

    Args:
        pairs: Visible and thermal images of one rig, as `Matcher.match` takes them. One pair is
            enough; of many, the 16 most detailed and varied are used.
        matcher: Supplies the network, device and threads; by default `Matcher()`.

    Returns:
        The calibration, with an epipole if the matches lie at several depths.

    Raises:
        CrossbandError: An image is malformed, no single alignment fits, or the pairs disagree.
    """
    grays: list[GrayPair] = []
    for index, pair in enumerate(pairs):
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise CrossbandError(
                f"pairs[{index}] is a {type(pair).__name__}, not (visible, thermal): pass a list "
                "such as [(visible, thermal)]"
            )
        images = validate_image(pair[0], "visible"), validate_image(pair[1], "thermal")
        grays.append(GrayPair.from_images(*images))
        if grays[-1].sizes != grays[0].sizes:
            raise CalibrationError(
                f"pairs[{index}] has the sizes {grays[-1].sizes}, but pairs[0] has "
                f"{grays[0].sizes}, so they are not of one rig"
            )
        if len(grays) == 4 * FIT_PAIR_COUNT:  # bounds the memory of a long iterable
            grays = select_informative_pairs(grays, FIT_PAIR_COUNT) or grays[:1]
    if not grays:
        raise CrossbandError("pairs is empty: pass a list such as [(visible, thermal)]")
    return calibrate_rig(AutomaticCalibrator.from_matcher(matcher or Matcher()), grays).calibration


def calibrate_rig(
    calibrator: AutomaticCalibrator, pairs: Sequence[GrayPair], prior: Calibration | None = None
) -> CalibrationResult:
    """As `calibrate_pairs`, and raises CalibrationError if the pairs are of several rigs."""
    selected = select_informative_pairs(pairs, FIT_PAIR_COUNT)
    try:
        result = calibrator.calibrate_pairs(pairs, prior)
    except CalibrationError:
        if len(selected) > 1 and (first := _try_calibrate(calibrator, selected[:1])):
            _validate_agreement(calibrator, first, selected)
        raise
    if len(selected) > 1:
        _validate_agreement(calibrator, result, selected)
    return result


def verify_file(
    calibrator: AutomaticCalibrator, file: CalibrationFile, pairs: Sequence[GrayPair]
) -> Calibration:
    """Returns the interpretation of `file` that the pairs support.

    Raises:
        CalibrationError: The pairs contradict every interpretation, or do not select one.
    """
    candidates = file.get_candidates(*pairs[0].sizes)
    pairs = select_informative_pairs(pairs, VERIFICATION_PAIR_COUNT)
    if reference := _try_calibrate(calibrator, pairs):
        errors = [np.quantile(reference.inliers.compute_model_errors(c), 0.75) for c in candidates]
        limit = MAX_FILE_ERROR * get_tolerance(reference.calibration)
        if not min(np.nan_to_num(errors, nan=np.inf)) < limit:
            raise CalibrationError(
                f"the frames contradict {file.path} however it is read: it is {min(errors):.0f} "
                "thermal px from the alignment that they show. Check that it is this rig's, for "
                "these image sizes, and not transposed; or calibrate without --calibration"
            )
        candidates = [c for c, error in zip(candidates, errors, strict=True) if error < limit]
    if reference and len(candidates) == 1:
        return candidates[0]
    supports = {}
    for calibration in candidates:
        points = calibrator.collector.collect_matches(calibration, pairs)
        residuals = points.compute_model_errors(calibration) / get_tolerance(calibration)
        is_supported = points.compute_support(calibration) >= MIN_SUPPORT
        supports[calibration] = is_supported * float((1 / (1 + residuals**2)).sum())
    best, *others = sorted(candidates, key=lambda calibration: -supports[calibration])
    distinct = [c for c in others if best.distance_to(c) > get_tolerance(best) / 6]
    if others and not supports[best] > _MIN_SUPPORT_RATIO * max(
        (supports[c] for c in distinct), default=0
    ):
        raise CalibrationError(file.describe_ambiguity(*best.sizes))
    if not supports[best]:
        log.warning("The frames have too few matches to confirm %s: check the overlay", file.path)
    return best


def _try_calibrate(
    calibrator: AutomaticCalibrator, pairs: Sequence[GrayPair], prior: Calibration | None = None
) -> CalibrationResult | None:
    with suppress(CalibrationError):
        return calibrator.calibrate_pairs(pairs, prior)
    return None


def _validate_agreement(
    calibrator: AutomaticCalibrator, result: CalibrationResult, pairs: Sequence[GrayPair]
) -> None:
    """A pair agrees if it matches on the calibrated plane, or off it along one common line.

    A pair with few matches may only be difficult, so some must have an alignment of their own.
    """
    calibration = result.calibration
    points = calibrator.collector.collect_matches(calibration, pairs, [COARSE_SIDE])
    offsets = np.full(len(pairs), np.nan, complex)
    for index in range(len(pairs)):
        confident = points[(points.pair_index == index) & points.is_confident]
        if len(confident) >= MIN_INLIERS:
            offsets[index] = np.median(confident.compute_displacements(calibration), axis=0) @ (
                1,
                1j,
            )
    axes = np.exp(1j * np.radians(np.arange(0, 180, 2)))[:, None]
    is_on_axis = np.abs((offsets / axes).imag) < PARALLAX_MARGIN * get_tolerance(calibration)
    agrees = is_on_axis[is_on_axis.sum(axis=1).argmax()]
    if agrees.mean() >= MIN_AGREEING_FRACTION:
        return
    for index in np.flatnonzero(~agrees)[:_MAX_REALIGNED_PAIRS]:
        pair = [pairs[index]]
        own = _try_calibrate(calibrator, pair, calibration) or _try_calibrate(calibrator, pair)
        distance = np.median(own.inliers.compute_model_errors(calibration)) if own else 0
        if not distance < PARALLAX_MARGIN * get_tolerance(calibration):
            raise CalibrationError(
                f"{agrees.sum()} of {len(pairs)} pairs agree on one alignment, and another is "
                f"{distance:.0f} thermal px from it: calibrate from the pairs of one rigid rig, or "
                "give `replay` and `register` --per-pair"
            ) from None
