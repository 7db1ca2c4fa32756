import pytest

from crossband.redaction import redact_secrets


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://admin:hunter2@127.0.0.1/stream",
        "RTSP://admin:a@b/c hunter2@127.0.0.1/stream",
        "rtsp://admin:1#hunter2@127.0.0.1/stream",
        "rtsp://hunter2@127.0.0.1/stream",
        "rtps://admin:hunter2@127.0.0.1/stream",
        "rtsp:/admin:hunter2@127.0.0.1/stream",
        "rtsp//admin:hunter2@127.0.0.1/stream",
        "rtsp:admin:hunter2@127.0.0.1/stream",
        "rtsp://admin;hunter2@127.0.0.1/stream",
        "admin:hunter2@127.0.0.1:554/stream",
        "/etc/crossband/admin:my hunter2@127.0.0.1/stream",
        "/etc/crossband/rtsp/admin:x@127.0.0.1/hunter2",
        "127.0.0.1:554/hunter2",
        "http://127.0.0.1/video?user=admin&psw=hunter2&channel=1",
        "http://127.0.0.1/video?hunter2",
        "http://127.0.0.1/video?x=a&hunter2",
        "http://127.0.0.1/video;jsessionid=hunter2",
        "http://127.0.0.1#hunter2",
        "rtsp://127.0.0.1/user=admin_password=hunter2_channel=1",
        "rtmp://127.0.0.1/live/hunter2",
        "https://127.0.0.1/hunter2.m3u8",
        "rtsps://127.0.0.1:7441/hunter2?enableSrtp",
    ],
)
@pytest.mark.parametrize("context", ["{}", "visible camera {}: timed out", "not '{}'"])
def test_only_the_safe_parts_of_a_url_are_shown(url, context):
    text = redact_secrets(context.format(url))
    assert "hunter2" not in text and "127.0.0.1" in text
    assert text.endswith(context.partition("{}")[2])
    assert redact_secrets(text) == text


@pytest.mark.parametrize(
    "text", ["rtsp://admin:hunter2/stream", "rtsp//cam.local/hunter2", "cam/video?psw=hunter2"]
)
def test_urls_without_a_clear_host_are_redacted(text):
    assert "hunter2" not in redact_secrets(text)


def test_each_camera_in_a_message_stays_identifiable():
    text = "rtsp://a:b@cam1:554/stream1: refused; http://c:d@[::1]/v.mjpg?psw=e: timed out"
    expected = "rtsp://***@cam1:554/stream1: refused; http://***@[::1]/v.mjpg?psw=***: timed out"
    assert redact_secrets(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "publishing on ipc:///run/crossband/mast and tcp://[::1]:5757",
        "metrics at http://127.0.0.1:9757/metrics",
        "cannot read /data/rtsp/run@2x/frame 10:36:17.png: no such file",
        "rtsp://10.0.0.2/Streaming/Channels/101",
        "use tcp://HOST:PORT, or `pip install '.[ros]'`",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert redact_secrets(text) == text
