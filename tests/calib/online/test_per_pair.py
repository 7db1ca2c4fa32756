from dataclasses import replace

import numpy as np
from synthetic_video import RIG

from crossband.calib.online.per_pair import PerPairCalibrator
from crossband.frames import Frame, Pair

FLAT = replace(RIG, parallax=0)


def test_each_pair_gets_its_own_calibration_or_reuses_the_previous(matcher):
    calibrator, calibrations = PerPairCalibrator(matcher), []
    rigs = [replace(FLAT, thermal_shift=(50, 20))] * 2 + [replace(FLAT, thermal_roll=110)]
    for number, rig in enumerate(rigs):
        images = rig.render_visible(number), rig.render_thermal(number)
        assert len(calibrator.match_pair(Pair(*(Frame(image, number, 0) for image in images)))) > 50
        assert rig.get_calibration().distance_to(calibrator.calibration) < 1
        calibrations.append(calibrator.calibration)
    assert calibrations[0] is calibrations[1]

    blank = Frame(np.zeros((240, 320), np.uint8), 3, 0)
    assert not len(calibrator.match_pair(Pair(blank, blank)))
    assert calibrator.calibration is None and "no detail" in calibrator.report.reason
