import cv2
import numpy as np
import pytest

from crossband import Calibration, CrossbandError
from crossband.calib.edge_blending import (
    EdgeBlendingDetector,
    check_edge_blending,
    has_blended_edges,
)
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.images import to_grayscale
from crossband.simulation.rig import SimulatedRig

RIG = SimulatedRig(thermal_zoom=1.2, thermal_roll=3)
VISIBLE, THERMAL, CALIBRATION = RIG.render_visible(0), RIG.render_thermal(0), RIG.get_calibration()
WARPED_VISIBLE = cv2.warpPerspective(VISIBLE, CALIBRATION.homography, (640, 480))


def blend_edges(strength=1, shift=10):
    gray = np.roll(to_grayscale(WARPED_VISIBLE), shift, axis=1).astype(np.float32)
    edges = gray - cv2.GaussianBlur(gray, (0, 0), 1.5)
    heat = cv2.applyColorMap(cv2.blur(THERMAL, (5, 5)), cv2.COLORMAP_INFERNO)
    return (heat + strength * edges[..., None]).clip(0, 255).astype(np.uint8)


def draw_overlay(image):
    image = image.copy()
    for y in range(30, 480, 60):
        for level, thickness in ((0, 4), (255, 1)):
            cv2.putText(
                image, "2025-10-06 10:36:17 CAM1 " * 2, (5, y), 0, 0.8, [level] * 3, thickness
            )
    return image


@pytest.mark.parametrize(("strength", "shift"), [(1, 0), (0.5, 10), (2, -20)])
def test_blended_edges_are_refused_wherever_they_lie(strength, shift):
    with pytest.raises(CrossbandError, match="MSX"):
        check_edge_blending([(VISIBLE, blend_edges(strength, shift))], CALIBRATION)


def test_thermal_images_near_infrared_and_overlays_are_not_blended():
    assert not has_blended_edges(VISIBLE, THERMAL, CALIBRATION)
    assert not has_blended_edges(VISIBLE, WARPED_VISIBLE[..., 2], CALIBRATION)
    assert not has_blended_edges(VISIBLE, np.zeros_like(THERMAL), CALIBRATION)
    overlaid = draw_overlay(VISIBLE), draw_overlay(THERMAL)
    assert not has_blended_edges(*overlaid, Calibration.identity((640, 480)))
    assert not has_blended_edges(VISIBLE[:8, :8], THERMAL[:8, :8], Calibration.identity((8, 8)))


def test_a_stream_is_refused_until_blending_is_turned_off():
    detector, blended = EdgeBlendingDetector(), blend_edges()
    thermals = [blended] * 30 + [THERMAL] * 400
    results = [detector.is_blended(VISIBLE, thermal, CALIBRATION) for thermal in thermals]
    assert all(results[:30]) and not results[-1]


def test_a_real_msx_preview_is_blended(real_data):
    path = real_data / "native/flir-radiometric.jpg"
    homography = np.array([[1.4, 0, -116], [0, 1.4, -109], [0, 0, 1]])
    calibration = Calibration(homography, (480, 640), (480, 640))
    assert has_blended_edges(open_recording(path)[0].visible.image, cv2.imread(path), calibration)
