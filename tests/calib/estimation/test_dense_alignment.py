from dataclasses import replace

import cv2
import numpy as np
import pytest

from crossband import Calibration
from crossband.calib.estimation.dense_alignment import align_hypotheses
from crossband.calib.estimation.image_pairs import GrayPair
from crossband.calib.estimation.search import Hypothesis
from crossband.simulation.rig import SimulatedRig

RIG = SimulatedRig(parallax=0, thermal_size=(320, 240), thermal_zoom=1.6)
TRUTH = RIG.get_calibration()


def perturb_truth(degrees, scale, shift=(0, 0)):
    similarity = np.vstack([cv2.getRotationMatrix2D((160, 120), degrees, scale), (0, 0, 1)])
    similarity[:2, 2] += shift
    return Hypothesis(0, similarity @ TRUTH.homography, "thermal")


def measure_error(truth, hypothesis):
    return truth.distance_to(Calibration(hypothesis.homography, *truth.sizes))


@pytest.mark.parametrize(
    "start", [(7, 1.08), (-7, 0.93), (0, 1, (14, -10))], ids=["larger", "smaller", "shifted"]
)
def test_half_a_search_step_converges_and_outranks_a_wrong_hypothesis(calibrator, start):
    pair = GrayPair.from_images(RIG.render_visible(0), RIG.render_thermal(0))
    hypotheses = [perturb_truth(90, 1), perturb_truth(*start)]
    rigid, _ = align_hypotheses(calibrator.collector, hypotheses, [pair])
    assert len(rigid) == 1 and measure_error(TRUTH, rigid[0]) < 1


def test_keystone_is_found_from_a_similarity(calibrator):
    center = np.array([[1, 0, 160], [0, 1, 120], [0, 0, 1]])
    keystone = center @ [[1, 0, 0], [0, 1, 0], [1.8e-3, 0, 1]] @ np.linalg.inv(center)
    thermal = cv2.warpPerspective(RIG.render_thermal(0), keystone, RIG.thermal_size)
    pair = GrayPair.from_images(RIG.render_visible(0), thermal)
    rigid, deformed = align_hypotheses(calibrator.collector, [perturb_truth(0, 1)], [pair])
    truth = replace(TRUTH, homography=keystone @ TRUTH.homography)
    assert deformed[0].score > 1.5 * rigid[0].score and measure_error(truth, deformed[0]) < 1.5
