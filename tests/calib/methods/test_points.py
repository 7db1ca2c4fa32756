import numpy as np
import pytest

from crossband import Calibration, CrossbandError
from crossband.calib.formats.points_csv import read_points
from crossband.calib.methods.points import OutlierPointError, calibrate_from_points
from crossband.geometry import Distortion, Lens

SIZES = (1280, 960), (520, 400)
TRUTH = Calibration([[0.5, 0.01, -60], [-0.01, 0.5, -30], [2e-5, 0, 1]], *SIZES)
VISIBLE = np.array([(200, 130), (1100, 150), (1050, 820), (180, 800), (640, 420), (900, 500.0)])
CLEAN = "visible_x,visible_y,thermal_x,thermal_y\n1100.5,130,490.25,25\n180,800.5,30,359.75\n"
BODY = CLEAN.split("\n", 1)[1]


def read_csv(tmp_path, content):
    (tmp_path / "p.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_points(tmp_path / "p.csv")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        BODY,
        BODY.replace(",", "  "),
        "Points\n" + BODY.replace("\n", ",\n"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1100", "1.100"),
        CLEAN.replace("1100.5", '"1,100.5"'),
        "Rig 2,,,\n\n# picked on Monday\n" + CLEAN + ",,,\n",
        CLEAN.replace("_y\n", "_y\npx,px,px,px\n"),
        "#,IR x (px),IR y (px),Y RGB,X RGB,note\n1,490.25,25,130,1100.5,café\n"
        "2,30,359.75,800.5,180,\n".encode("cp1252"),
    ],
)
def test_points_read_the_same_however_they_were_saved(tmp_path, content):
    points = read_csv(tmp_path, content)
    assert points.visible_xy.tolist() == [[1100.5, 130], [180, 800.5]]
    assert points.thermal_xy.tolist() == [[490.25, 25], [30, 359.75]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("x1,y1,x2,y2\n" + BODY, "expected a header"),
        (CLEAN.replace("800.5", "nan"), "line 3: 'nan'"),
        (CLEAN.replace("800.5", ""), "line 3: ''"),
        (CLEAN.replace("800.5", "800,5"), "line 3 has 5 cells"),
        (BODY.replace("1100.5", "n/a"), "line 1: 'n/a'"),
        ("1.100;130;490;25", "decimal or thousands"),
        (CLEAN.replace("_y\n", "_y,vis_x\n"), "only once"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_line(tmp_path, content, cause):
    with pytest.raises(CrossbandError, match=cause):
        read_csv(tmp_path, content)


def test_five_picked_points_give_the_homography():
    click_error = np.random.default_rng(0).normal(0, 0.5, (5, 2))
    result = calibrate_from_points(VISIBLE[:5], TRUTH.to_thermal(VISIBLE[:5]) + click_error, SIZES)
    assert TRUTH.distance_to(result.calibration) < 1
    assert 0 < result.quality.residual_px < 1


def test_points_go_through_a_known_lens():
    lens = Lens("radtan", (400, 400), (260, 200), (-0.3, 0.1, 0, 0))
    truth = Calibration.from_lenses(Distortion(TRUTH.homography, None, lens), *SIZES)
    result = calibrate_from_points(VISIBLE, truth.to_thermal(VISIBLE), SIZES, (None, lens))
    assert truth.distance_to(result.calibration) < 0.01


def displace_point(index, offset):
    thermal = TRUTH.to_thermal(VISIBLE)
    thermal[index] += offset
    return VISIBLE, thermal


LINE = np.array([(200 + 150 * n, 200 + 100 * n) for n in range(5)] + [(1000, 200)])


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        (displace_point(4, (0, 30)), "check point 5"),
        (displace_point(2, (900, 0)), "point 3: .* outside the 520x400 thermal"),
        ((VISIBLE[:3], VISIBLE[:3] / 4), "4 to 10,000 points, not 3"),
        ((LINE, TRUTH.to_thermal(LINE)), "along a line"),
        ((VISIBLE / 30 + 300, TRUTH.to_thermal(VISIBLE / 30 + 300)), "one cluster"),
        ((VISIBLE[:4], TRUTH.to_thermal(VISIBLE[[0, 1, 3, 2]])), "out of order"),
    ],
)
def test_degenerate_points_are_refused(points, cause):
    with pytest.raises(CrossbandError, match=cause):
        calibrate_from_points(*points, SIZES)


LEPTON = Calibration([[0.165, 0, -36], [0, 0.165, 15], [0, 0, 1]], (1280, 720), (120, 160))
BOARD_CLICKS = np.array([(520, 300), (700, 310), (510, 600), (710, 590), (580, 420), (650, 500.0)])


@pytest.mark.parametrize("index", range(6))
@pytest.mark.parametrize("square", [(8, 0), (0, -8)])
def test_one_click_a_square_off_is_named(index, square):
    thermal = LEPTON.to_thermal(BOARD_CLICKS) + np.random.default_rng(index).normal(0, 0.4, (6, 2))
    result = calibrate_from_points(BOARD_CLICKS, thermal, LEPTON.sizes)
    assert LEPTON.distance_to(result.calibration) < 2 and result.leave_one_out_px.max() < 3
    thermal[index] += square
    with pytest.raises(OutlierPointError, match=f"check point {index + 1}") as error:
        calibrate_from_points(BOARD_CLICKS, thermal, LEPTON.sizes)
    assert error.value.point_index == index and error.value.error_px == pytest.approx(8, abs=2.5)


@pytest.mark.parametrize(
    "change", [[[-1, 0, 519], [0, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 0], [8e-4, 0, 1]]]
)
def test_points_fit_a_mirrored_rig_and_a_strong_keystone(change):
    truth = Calibration(change @ TRUTH.homography, *SIZES)
    result = calibrate_from_points(VISIBLE, truth.to_thermal(VISIBLE), SIZES)
    assert truth.distance_to(result.calibration) < 0.01
