import http.client
import json
import re
from contextlib import closing
from dataclasses import replace
from urllib.parse import urlsplit

import av
import cv2
import numpy as np
import pytest
import zmq
from browsers import start_viewer
from messages import MATCHES, STATUS
from processes import Daemon, find_free_endpoint, get_error_line, run_crossband, wait_until
from selenium.webdriver import Keys
from synthetic_video import RIG, PushedRig, write_calibration, write_image_recording

from crossband import Calibration, Registration, Subscriber
from crossband.daemon.viewer.panels import ARROW_GAIN, SCORE_COLORS, draw_panels
from crossband.images import decode_jpeg

UNEQUAL = replace(RIG, visible_size=(1280, 960), thermal_zoom=1.2, thermal_roll=5)
BLACK = np.zeros((480, 640), np.uint8)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("view")
    cameras = PushedRig(find_free_endpoint(), find_free_endpoint(), UNEQUAL)
    calibration = write_calibration(directory / "given.yaml", UNEQUAL)
    arguments = "run", *cameras.arguments, "--calibration", calibration, "--threads", 1
    with Daemon(arguments, directory) as daemon, cameras:
        daemon.wait_for_matches()
        yield daemon


def send_request(url, path, body=None, headers=None):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()


def compute_centroid(image):
    moments = cv2.moments(image.max(axis=2))
    return moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]


def make_thumbnail(image):
    return cv2.resize(image, (80, 60), interpolation=cv2.INTER_AREA)


def make_single_match(score=0.99):
    return replace(
        MATCHES,
        visible_xy=np.float32([[400.5, 200.5]]),
        thermal_xy=np.float32([[210, 100]]),
        score=np.float32([score]),
    )


@pytest.mark.parametrize(("score", "color"), [(0.2, 0), (0.76, 8), (1, -1)])
def test_a_match_is_drawn_at_its_position_in_its_score_s_color(score, color):
    panels = draw_panels(make_single_match(score), BLACK, BLACK)
    assert set(panels) == {"visible", "thermal"}
    assert np.allclose(compute_centroid(panels["visible"]), (200, 100), atol=0.3)
    assert np.allclose(compute_centroid(panels["thermal"]), (210, 100), atol=0.3)
    assert np.array_equal(panels["thermal"][100, 210], SCORE_COLORS[color])


def test_an_arrow_runs_from_the_prediction_towards_the_match():
    calibration = Calibration.from_dict(STATUS.calibration)
    arrows = draw_panels(replace(make_single_match(), calibration=calibration), BLACK, BLACK)[
        "arrows"
    ]
    columns = np.flatnonzero(arrows.max(axis=(0, 2)) > 100)
    assert np.allclose(columns[[0, -1]], (200, 200 + 10 * ARROW_GAIN), atol=1.5)


@pytest.mark.parametrize("displacement", [None, (12, -5)])
def test_the_blend_warps_the_visible_image_by_the_registration(displacement):
    calibration = replace(UNEQUAL, thermal_size=(640, 480)).get_calibration()
    field = np.full((60, 80, 3), (*(displacement or (0, 0)), 1), np.float32)
    registration = displacement and Registration(calibration, field, np.diag([8.0, 8, 1]))
    message = replace(MATCHES, calibration=calibration, registration=registration)
    visible = cv2.circle(np.zeros((960, 1280), np.uint8), (900, 300), 12, 255, -1)
    blend = draw_panels(message, visible, BLACK)["blend"]
    (expected,) = calibration.to_thermal([900, 300]) + field[0, 0, :2]
    assert np.allclose(compute_centroid(blend - blend[0, 0]), expected, atol=0.3)


def test_previews_go_out_only_while_they_are_asked_for_by_name(daemon):
    def receive_topics(socket):
        while socket.poll(0):
            socket.recv()
        topics = []
        while topics.count(b"matches") < 10:
            topics.append(socket.recv().partition(b"/")[0])
        return topics

    with (
        zmq.Context.instance().socket(zmq.SUB) as catch_all,
        Subscriber(daemon.endpoint) as subscriber,
    ):
        catch_all.rcvtimeo = 60_000
        catch_all.subscribe("")
        catch_all.connect(daemon.endpoint)
        assert b"preview" not in receive_topics(catch_all)
        subscriber.want_previews()
        preview = wait_until(lambda: (m := subscriber.recv_any(1)) and m.kind == "preview" and m)
        assert decode_jpeg(preview.visible_jpeg).shape == (768, 1024, 3)
        assert decode_jpeg(preview.thermal_jpeg).shape == (240, 320, 3)
        subscriber.want_previews(False)
        wait_until(lambda: b"preview" not in receive_topics(catch_all))


def test_the_page_shows_a_live_rig_from_its_own_server_alone(daemon, page):
    def get_images():
        return page.evaluate_all("#live img:not([hidden])", "element.src")

    with start_viewer(daemon.endpoint) as url:
        page.open_url(url)
        first = wait_until(lambda: len(images := get_images()) == 4 and images)
        wait_until(lambda: len(set(get_images()) - set(first)) == 4)
        page.wait_for_text("#state", "ok")
        page.wait_for_text("#fields", "px")
        wait_until(lambda: min(page.evaluate_all("polyline", "element.points.length")) > 1)
        page.click_button("pause")
        page.wait_for_text("#visible .age", "paused")
        page.press_keys(*[Keys.TAB] * 5)
        page.wait_for_text("#selection", "score")
        assert re.search(r"thermal value \d+,", page.get_text("#selection"))
        fetched = page.driver.execute_script("return performance.getEntriesByType('resource')")
        assert fetched and all(entry["name"].startswith(url) for entry in fetched)


def test_the_server_refuses_requests_that_its_page_would_not_send(daemon):
    line = [[n * 50, n * 40] for n in range(5)]
    with start_viewer(daemon.endpoint) as url:
        wait_until(lambda: "snapshot" in json.loads(send_request(url, "/update?shown=")[1]))
        still_id = json.loads(send_request(url, "/still")[1])["id"]
        clicks = {"still_id": still_id, "visible_xy": line, "thermal_xy": line}
        assert url.startswith("http://127.0.0.1:")
        assert send_request(url, "/", headers={"Host": "localhost:1"})[0] == 200
        assert send_request(url, "/update", headers={"Host": "rebound.example"})[0] == 403
        assert send_request(url, "/../server.py")[0] == 404
        for body, cause in [
            ("{", "not JSON"),
            ("{}", "is missing"),
            (json.dumps(clicks | {"still_id": "old"}), "expired"),
            (json.dumps(clicks), "along a line"),
            (json.dumps(clicks | {"thermal_xy": line[1:]}), "needs its thermal point"),
        ]:
            code, response_body = send_request(url, "/calibration", body)
            assert code == 422 and cause in response_body
        too_long = {"Content-Length": "2000000"}
        assert "1,000,000" in send_request(url, "/calibration", "{}", headers=too_long)[1]
        assert "already in use" in get_error_line("view", "--http", urlsplit(url).netloc)


def test_render_writes_a_frame_for_each_pair_at_the_recording_s_pace(tmp_path):
    recording, video = write_image_recording(tmp_path / "recording", 5), tmp_path / "out.mp4"
    result = run_crossband("replay", recording, "--render", video)
    assert result.returncode == 0 and "publishing" not in result.stderr, result.stderr
    with av.open(video) as container:
        frames = list(container.decode(video=0))
    assert np.allclose([frame.time for frame in frames], np.arange(5) / 30, atol=1e-3)
    shown = make_thumbnail(frames[4].to_ndarray(format="bgr24")[68:548, :640])
    psnr = [cv2.PSNR(shown, make_thumbnail(RIG.render_visible(number))) for number in range(5)]
    assert np.argmax(psnr) == 4 and psnr[4] > 20

    before = video.read_bytes()
    assert "--overwrite" in get_error_line("replay", recording, "--render", video)
    sources = "--visible", video, "--thermal", video
    assert "this command reads it" in get_error_line(
        "replay", *sources, "--render", video, "--overwrite"
    )
    assert ".mp4" in get_error_line("replay", recording, "--render", tmp_path / "out.gif")
    assert video.read_bytes() == before
