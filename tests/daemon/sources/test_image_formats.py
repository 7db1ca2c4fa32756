import cv2
import numpy as np
import pytest
import tifffile
from processes import get_error_line
from sensor_frames import make_counts, write_flir_jpeg
from synthetic_video import RIG, write_image, write_video

from crossband import CrossbandError
from crossband.daemon.sources.recordings.base import Playback
from crossband.daemon.sources.recordings.images import read_image
from crossband.daemon.sources.recordings.opening import open_recording

PHOTO, COUNTS = RIG.render_visible(0), make_counts(160, 120)
CELSIUS = np.round(COUNTS[:12, :16] / 100 - 180, 2)


@pytest.mark.parametrize("is_png", [True, False])
def test_a_flir_jpeg_is_a_pair_alone_in_a_directory_or_as_one_camera(tmp_path, is_png):
    path = write_flir_jpeg(tmp_path / "card/FLIR0001.jpg", PHOTO, COUNTS, is_png)
    photo_path = write_image(tmp_path / "card/FLIR0002.jpg", PHOTO)
    for arguments in ([path], [tmp_path], [None, path, path], [None, photo_path, path]):
        (pair,) = open_recording(*arguments)
        assert cv2.PSNR(pair.visible.image, PHOTO) > 28
        assert pair.thermal.image.dtype == np.uint16 and np.array_equal(pair.thermal.image, COUNTS)


def test_a_flir_jpeg_without_a_photo_or_with_damage_names_the_cause(tmp_path):
    path = write_flir_jpeg(tmp_path / "a.jpg", None, COUNTS)
    with pytest.raises(CrossbandError, match="no photo"):
        list(open_recording(path))
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(CrossbandError, match="FLIR records are corrupt"):
        read_image(path, "thermal")


def test_a_real_flir_jpeg_opens(real_data):
    (pair,) = open_recording(real_data / "native/flir-radiometric.jpg")
    assert pair.visible.image.ndim == 3 and pair.thermal.image.dtype == np.uint16
    assert np.ptp(pair.thermal.image) < 10_000  # in the wrong byte order, it spans all 16 bits


@pytest.mark.parametrize("visible_suffix", [".tiff", ".mkv", ".npy"])
@pytest.mark.parametrize("dtype", ["u2", ">u2", "f4", "f8", "i2"])
def test_a_tiff_stack_pairs_by_position(tmp_path, visible_suffix, dtype):
    photos, visible = (
        [RIG.render_visible(n) for n in range(4)],
        tmp_path / f"visible{visible_suffix}",
    )
    {".tiff": cv2.imwritemulti, ".mkv": write_video, ".npy": np.save}[visible_suffix](
        visible, photos
    )
    pages = np.stack([COUNTS + n for n in range(4)])
    tifffile.imwrite(tmp_path / "thermal.tif", pages.astype(dtype), photometric="minisblack")
    for arguments in ([tmp_path], [None, visible, tmp_path / "thermal.tif"]):
        pairs = list(open_recording(*arguments))
        assert np.array_equal([pair.visible.image for pair in pairs], photos)
        assert np.array_equal([pair.thermal.image for pair in pairs], pages)


def test_a_stack_of_another_length_needs_its_frame_rate(tmp_path):
    write_video(tmp_path / "visible.mkv", [PHOTO] * 10)
    cv2.imwritemulti(tmp_path / "thermal.tif", [COUNTS] * 2)
    with pytest.raises(CrossbandError, match=r"2 pages .* 10 frames.*--thermal-fps"):
        open_recording(tmp_path)
    recording = open_recording(tmp_path, playback=Playback(thermal_fps=5))
    assert [pair.visible.number for pair in recording] == [0, 5]


@pytest.mark.parametrize("is_preview_first", [True, False])
def test_a_radiometric_tiff_gives_its_data_and_not_its_preview(tmp_path, is_preview_first):
    pages = [PHOTO, np.float32(COUNTS / 100), np.float32(COUNTS[::2, ::2])]
    cv2.imwritemulti(tmp_path / "a.tif", pages if is_preview_first else pages[::-1])
    assert np.array_equal(read_image(tmp_path / "a.tif", "thermal"), pages[1])
    assert np.array_equal(read_image(tmp_path / "a.tif", "visible"), PHOTO)


@pytest.mark.parametrize(
    "array", [CELSIUS, CELSIUS[..., None], CELSIUS[None], CELSIUS.astype(">f4")]
)
def test_npy_temperatures_are_read(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    assert np.array_equal(read_image(tmp_path / "a.npy"), np.float32(CELSIUS))


@pytest.mark.parametrize(
    "array", [np.zeros(9), np.full((9, 9), "a"), np.array([{}]), np.zeros((0, 9))]
)
def test_npy_files_that_hold_no_image_are_refused(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(CrossbandError, match=r"a\.npy"):
        read_image(tmp_path / "a.npy")


def format_table(delimiter=",", cell="{}", decimal=".", prefixes=None, end="\n"):
    rows = [[cell.format(value).replace(".", decimal) for value in row] for row in CELSIUS]
    lines = zip(prefixes or [""] * len(rows), rows, strict=True)
    return "".join(prefix + delimiter.join(row) + end for prefix, row in lines)


TABLES = {
    "plain": format_table().encode(),
    "spaces": format_table("  ", "{:7}").encode(),
    "padded commas": format_table(", ").encode(),
    "european excel": format_table(";", decimal=",", end="\r\n").encode("utf-8-sig"),
    "unicode text": format_table("\t", decimal=",").encode("utf-16"),
    "quoted decimal commas": format_table(",", '"{}"', ",").encode(),
    "trailing delimiter": format_table(";", end=";\n").encode(),
    "units": format_table(";", "{} °C").encode("cp1252"),
    "flir tools": (
        "File: C:\\FLIR0001.jpg\nEmissivity:,0.95\n\n"
        + format_table(prefixes=["Frame 1,"] + [","] * 11)
    ).encode(),
    "pandas": (
        "".join(f",{n}" for n in range(16))
        + "\n"
        + format_table(prefixes=[f"{n}," for n in range(12)])
    ).encode(),
}


@pytest.mark.parametrize("name", TABLES)
def test_csv_temperatures_are_read_as_they_are_exported(tmp_path, name):
    (tmp_path / "a.csv").write_bytes(TABLES[name])
    assert np.array_equal(read_image(tmp_path / "a.csv"), np.float32(CELSIUS))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"time,value\n1,2\n", "expected a table"),
        (TABLES["plain"][:-20], "line 12 has 13 cells"),
        (
            format_table().replace(f",{CELSIUS[3, 3]}", ",hot").encode(),
            r"line \d: 'hot.*' is not a temperature",
        ),
        (format_table(prefixes=["Frame 1,"] + [","] * 11).encode() * 2, "several frames"),
    ],
)
def test_a_malformed_table_names_its_cause(tmp_path, content, cause):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(CrossbandError, match=cause):
        read_image(tmp_path / "a.csv")


def test_a_no_data_margin_stays_part_of_a_table(tmp_path):
    padded = np.pad(CELSIUS, 2, constant_values=np.nan)
    np.savetxt(tmp_path / "a.csv", padded, "%.2f", ",")
    assert np.array_equal(read_image(tmp_path / "a.csv"), np.float32(padded), equal_nan=True)


def test_tables_are_frames_only_where_they_outnumber_the_images(tmp_path):
    for name in ("1", "2"):
        write_image(tmp_path / f"visible/{name}.png", PHOTO)
        (tmp_path / "thermal").mkdir(exist_ok=True)
        (tmp_path / f"thermal/{name}.csv").write_bytes(TABLES["plain"])
    assert [pair.thermal.size for pair in open_recording(tmp_path)] == [(16, 12)] * 2
    for name in ("1", "2"):
        write_image(tmp_path / f"thermal/{name}.png", COUNTS)
    assert [pair.thermal.size for pair in open_recording(tmp_path)] == [(160, 120)] * 2


@pytest.mark.parametrize("suffix", [".png", ".tif", ".npy", ".mkv"])
def test_an_image_over_the_size_limit_names_the_limit(tmp_path, suffix):
    image, path = np.zeros((7200, 7200), np.uint8), tmp_path / f"large{suffix}"
    if suffix == ".mkv":
        write_video(path, [image])
    else:
        (np.save if suffix == ".npy" else write_image)(path, image)
    sources = "--visible", path, "--thermal", path
    assert "50,000,000 pixels" in get_error_line("record", tmp_path / "out", *sources)
