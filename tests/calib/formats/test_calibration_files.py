import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml

from crossband import Calibration, CrossbandError, load_calibration
from crossband.calib.formats import load_camera, read_calibration_file, save_calibration
from crossband.geometry import is_inside, make_point_grid

GOLDEN = Path(__file__).parents[2] / "golden/calibration-1.yaml"
MINIMAL = """\
homography: [[0.5, 0, -60.25], [0, 0.5, -40.25], [0, 0, 1]]
visible_size: [1280, 960]   # width, height
thermal_size: [520, 400]
"""
HALF = np.array([[0.5, 0, -60.25], [0, 0.5, -40.25], [0, 0, 1]])
SIZES = {"visible_size": (1280, 960), "thermal_size": (520, 400)}
EXPECTED = Calibration(HALF, **SIZES)
FORWARD = {"direction": "visible-to-thermal", **SIZES}


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="file.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


def write_storage(path, **entries):
    file = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    for name, entry in entries.items():
        file.write(name, entry)
    file.release()
    return path


def make_camchain(model="radtan", topics=("/color", "/thermal")):
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = cv2.Rodrigues(np.array([0.02, -0.03, 0.01]))[0], (0.1, 0, 0.01)
    cameras = [
        {"intrinsics": [900, 905, 640, 470], "resolution": [1280, 960], "rostopic": topics[0]},
        {"intrinsics": [500, 498, 255, 204], "resolution": [520, 400], "rostopic": topics[1]},
    ]
    cameras[0] |= {"distortion_coeffs": [-0.1, 0.05, 0.001, 0.002], "timeshift_cam_imu": 0.01}
    cameras[1] |= {"distortion_coeffs": [-0.3, 0.1, -0.001, 0], "timeshift_cam_imu": 0.04}
    cameras[1]["T_cn_cnm1"] = pose.tolist()
    shared = {"camera_model": "pinhole", "distortion_model": model}
    return {f"cam{index}": camera | shared for index, camera in enumerate(cameras)}


def get_camera_matrix(camera):
    fx, fy, cx, cy = camera["intrinsics"]
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1.0]])


def project_points(camera, xyz):
    library = cv2.fisheye if camera["distortion_model"] == "equidistant" else cv2
    lens = get_camera_matrix(camera), np.array(camera["distortion_coeffs"], float)
    return library.projectPoints(xyz[None].copy(), np.zeros(3), np.zeros(3), *lens)[0].reshape(
        -1, 2
    )


def assert_projects_as_opencv(calibration, chain, distance):
    xyz = np.c_[(make_point_grid((2, 2), 12) - 0.5) * distance, np.full(144, distance)]
    pose = np.array(chain["cam1"]["T_cn_cnm1"])
    visible = project_points(chain["cam0"], xyz)
    thermal = project_points(chain["cam1"], xyz @ pose[:3, :3].T + pose[:3, 3])
    assert is_inside(thermal, calibration.thermal_size).sum() > 50
    assert np.allclose(calibration.to_thermal(visible), thermal, atol=1e-3)
    assert np.allclose(calibration.to_visible(thermal), visible, atol=1e-3)


@pytest.mark.parametrize(
    "content",
    [
        MINIMAL,
        MINIMAL.replace("0.5", "5e-01").replace("960", "0960"),
        MINIMAL.replace("\n", "\r\n").encode("utf-8-sig"),
        MINIMAL.encode("utf-16"),
    ],
)
def test_the_minimal_file_loads(write_file, content):
    assert load_calibration(write_file(content)) == EXPECTED


def test_the_first_version_keeps_its_meaning_and_its_form(tmp_path):
    calibration = load_calibration(GOLDEN)
    assert (calibration.id, calibration.time_offset_ns) == ("4eedeac8dafe", -40_000_000)
    assert np.allclose(calibration.to_thermal([[1040, 480]]), [[450, 200]])
    save_calibration(calibration, tmp_path / "again", {"method": "automatic", "residual_px": 0.5})
    assert (tmp_path / "again").read_text() == GOLDEN.read_text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (MINIMAL.replace("homography", "homograhpy"), "'homograhpy'; is it 'homography'"),
        (MINIMAL.replace("thermal_size", "#"), "thermal_size is missing"),
        (MINIMAL + "thermal_size: [640, 512]", "line 4 repeats 'thermal_size'"),
        (MINIMAL.replace("0.5", "0"), "singular"),
        (MINIMAL.replace("0.5", "0,5"), "3 rows of 3 numbers"),
        (MINIMAL.replace("520", "yes"), "thermal_size.0"),
        (MINIMAL + "version: 3\nnew_key: 1", "version 3 is newer"),
        (MINIMAL + f"time_offset_ns: {10**30}", "time_offset_ns"),
        (MINIMAL.replace("]]", "]"), "not valid YAML on line"),
        ("", "empty"),
        ("1,0,n/a\n0,1,0\n0,0,1", "3 rows of 3 numbers"),
        ("a: " + "[" * 50_000, "not valid YAML"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not valid YAML"),
        ("#" * 1_000_001, "over the limit"),
        ("1 0 0\n0 1 0\n", "3 rows of 3 numbers"),
        ("0,5 0 0\n0 0,5 0\n0 0 1", "3 rows of 3 numbers"),
        (b"\x93NUMPY\x01\x00junk", "damaged"),
        ("%YAML:1.0\nH: !!opencv-matrix\n  rows: 3\n  cols: 3\n  dt: d\n  data: [1]", "damaged"),
        ("<opencv_storage>" + "<a>" * 100_000, "too many entries"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_file_gets_one_line_with_the_cause(write_file, content, cause):
    with pytest.raises(CrossbandError, match=cause) as error:
        load_calibration(write_file(content))
    assert "file.yaml" in str(error.value) and "\n" not in str(error.value)


def test_saving_never_corrupts_an_existing_file(write_file, monkeypatch):
    path = write_file("existing content")
    with pytest.raises(CrossbandError, match="exists"):
        save_calibration(EXPECTED, path)

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(CrossbandError, match="No space"):
        save_calibration(EXPECTED, path, overwrite=True)
    assert path.read_text() == "existing content" and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "text",
    [
        "0.5 0 -60.25\n0 0.5 -40.25\n0 0 1\n",
        "# from NumPy\r\n5e-1,0,-60.25\r\n0,.5,-40.25\r\n0,0,1",
        "[0.5, 0, -60.25;\n 0, 0.5, -40.25;\n 0, 0, 1]",
        '"0.5","0","\N{MINUS SIGN}60.25"\r"0","0.5","-40.25"\r"0","0","1"',
        str(HALF),
        str(HALF.tolist()),
    ],
)
def test_a_bare_matrix_loads_as_people_print_it(write_file, text):
    assert load_calibration(write_file(text, "h.txt"), **FORWARD) == EXPECTED


def test_a_bare_matrix_leaves_its_direction_open(tmp_path):
    np.save(path := tmp_path / "h.npy", np.linalg.inv(HALF))
    assert load_calibration(path, direction="thermal-to-visible", **SIZES) == EXPECTED
    assert EXPECTED in read_calibration_file(path).get_candidates(*SIZES.values())
    with pytest.raises(CrossbandError, match="which camera is which"):
        load_calibration(path, **SIZES)
    with pytest.raises(CrossbandError, match="no image sizes"):
        load_calibration(path)


@pytest.mark.parametrize("name", ["h.yaml", "h.xml", "h.json"])
@pytest.mark.parametrize("key", ["H", "homography_matrix", "warp"])
def test_opencvs_homography_loads(tmp_path, name, key):
    assert load_calibration(write_storage(tmp_path / name, **{key: HALF}), **FORWARD) == EXPECTED


def test_the_header_of_opencv_4_is_read(tmp_path, write_file):
    body = write_storage(tmp_path / "h.yaml", H=HALF).read_text().split("\n", 1)[1]
    assert load_calibration(write_file("%YAML:1.0\n" + body), **FORWARD) == EXPECTED


def write_stereo_storage(path, chain, **entries):
    pose = np.array(chain["cam1"]["T_cn_cnm1"])
    entries |= {"R": pose[:3, :3].copy(), "T": pose[:3, 3].copy()}
    for number, camera in enumerate(chain.values(), 1):
        entries[f"M{number}"] = get_camera_matrix(camera)
        entries[f"D{number}"] = np.array([camera["distortion_coeffs"]], float)
    return write_storage(path, **entries)


def test_opencvs_stereo_calibration_projects_as_opencv(tmp_path):
    path = write_stereo_storage(tmp_path / "stereo.xml", chain := make_camchain())
    assert_projects_as_opencv(load_calibration(path, working_distance=3, **FORWARD), chain, 3)


@pytest.mark.parametrize("model", ["radtan", "equidistant"])
def test_a_camchain_projects_as_opencv(write_file, model):
    calibration = load_calibration(write_file(yaml.dump(make_camchain(model))), working_distance=2)
    assert_projects_as_opencv(calibration, make_camchain(model), 2)
    assert calibration.time_offset_ns == 30_000_000


def test_a_camchain_may_list_the_thermal_camera_first(write_file):
    chain = make_camchain()
    pose = np.linalg.inv(chain["cam1"].pop("T_cn_cnm1")).round(12).tolist()
    swapped = {"cam0": chain["cam1"], "cam1": chain["cam0"] | {"T_cn_cnm1": pose}}
    calibration = load_calibration(write_file(yaml.dump(swapped)), working_distance=2)
    assert_projects_as_opencv(calibration, make_camchain(), 2)


def test_a_camchain_needs_the_cameras_roles(write_file):
    path = write_file(yaml.dump(make_camchain(topics=("/first", "/second"))))
    with pytest.raises(CrossbandError, match="which camera is which"):
        load_calibration(path, working_distance=2)
    assert_projects_as_opencv(
        load_calibration(path, working_distance=2, **SIZES), make_camchain(), 2
    )


def test_a_camchain_is_metric_without_a_working_distance(write_file, tmp_path):
    chain = make_camchain()
    calibration = load_calibration(write_file(yaml.dump(chain)))
    xyz, pose = np.array([[0.3, -0.2, 2.0], [-1, 0.5, 7]]), np.array(chain["cam1"]["T_cn_cnm1"])
    visible_xy = project_points(chain["cam0"], xyz)
    thermal_xy = project_points(chain["cam1"], xyz @ pose[:3, :3].T + pose[:3, 3])
    assert np.allclose(calibration.triangulate(visible_xy, thermal_xy), xyz, atol=1e-4)
    save_calibration(calibration, path := tmp_path / "saved.yaml")
    assert "version: 2" in path.read_text() and load_calibration(path) == calibration


def test_a_camchain_may_have_opencvs_header_and_an_unrelated_omni_camera(write_file):
    chain = make_camchain()
    expected = load_calibration(write_file(yaml.dump(chain)))
    omni = {"camera_model": "omni", "intrinsics": [1.2, 700, 700, 320, 240], "rostopic": "/down"}
    chain["cam2"] = make_camchain()["cam1"] | omni
    assert load_calibration(write_file("%YAML:1.0 # for OpenCV\n" + yaml.dump(chain))) == expected
    chain["cam1"]["rostopic"], chain["cam2"]["rostopic"] = "/right", "/thermal"
    with pytest.raises(CrossbandError, match="cam2 is 'omni'"):
        load_calibration(write_file(yaml.dump(chain)))


@pytest.mark.parametrize("flag", [{"fisheye_model": 1}, {"distortion_model1": "fisheye"}, {}])
def test_four_coefficients_need_their_model_to_be_named(tmp_path, flag):
    chain = make_camchain()
    chain["cam0"] |= {"distortion_model": "equidistant", "distortion_coeffs": [-0.03, 0.01, 0, 0]}
    chain["cam1"]["distortion_coeffs"].append(0.01)
    path = write_stereo_storage(tmp_path / "stereo.yml", chain, **flag)
    if flag:
        assert_projects_as_opencv(load_calibration(path, working_distance=3, **FORWARD), chain, 3)
    else:
        with pytest.raises(CrossbandError, match="add `fisheye_model: 1`"):
            load_calibration(path, **FORWARD)


def make_camera_info(fx=500):
    return yaml.dump(
        {
            "image_width": 520,
            "image_height": 400,
            "camera_matrix": {"data": [fx, 0, 255, 0, 498, 204, 0, 0, 1]},
            "distortion_coefficients": {"data": [-0.3, 0.1, 0, 0, 0]},
        }
    )


def test_camera_info_is_a_lens_and_no_more(write_file):
    assert load_camera(write_file(make_camera_info())).lens.coefficients == (-0.3, 0.1, 0, 0, 0)
    with pytest.raises(CrossbandError, match="--thermal-lens"):
        load_calibration(write_file(make_camera_info()))
    with pytest.raises(CrossbandError, match="uncalibrated"):
        load_camera(write_file(make_camera_info(fx=0)))


def test_a_real_camchain_projects_as_opencv(real_data):
    path = real_data / "calibrations/kalibr-camchain.yaml"
    calibration = load_calibration(path, working_distance=10)
    assert_projects_as_opencv(calibration, yaml.safe_load(path.read_text()), 10)


@pytest.mark.parametrize("side", ["visible", "thermal"])
def test_real_camera_info_undistorts_as_opencv(real_data, side):
    path = real_data / f"calibrations/ros-{side}.yaml"
    camera, info = load_camera(path), yaml.safe_load(path.read_text())
    matrix = np.reshape(info["camera_matrix"]["data"], (3, 3))
    raw = make_point_grid(camera.size)
    ideal = np.c_[camera.lens.undistort(raw), np.ones(len(raw))] @ np.linalg.inv(matrix).T
    lens = matrix, np.array(info["distortion_coefficients"]["data"])
    assert np.allclose(cv2.projectPoints(ideal, np.zeros(3), np.zeros(3), *lens)[0][:, 0], raw)
