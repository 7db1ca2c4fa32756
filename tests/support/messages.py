"""The messages that tests/golden holds as bytes."""

from dataclasses import fields, replace

import numpy as np

from crossband import Calibration, Registration
from crossband.frames import Frame, Pair
from crossband.wire import MatchMessage, StatusMessage

MATCHES = MatchMessage(
    rig="mast",
    run_id="0123456789abcdef",
    seq=41,
    state="ok",
    visible_frame=140,
    thermal_frame=42,
    visible_time_ns=1_700_000_000_000_000_000,
    thermal_time_ns=1_700_000_000_004_000_000,
    clock="unix",
    skew_ns=4_000_000,
    visible_size=(1280, 960),
    thermal_size=(640, 480),
    sequence="",
    name="",
    model_id="dense-0a1b2c3d",
    calibration_id="a1b2c3d4e5f6",
    latency_ns=9_000_000,
    sent_ns=1_700_000_000_020_000_000,
    visible_xy=np.array([[10, 20.5], [301, 200]], np.float32),
    thermal_xy=np.array([[5, 10.25], [150.5, 100]], np.float32),
    score=np.array([0.75, 0.5], np.float32),
)
_CAMERA = {"connected": True, "frames_per_second": 30.0, "reconnects": 0}
STATUS = StatusMessage(
    rig="mast",
    run_id="0123456789abcdef",
    mode="live",
    state="ok",
    detail="",
    sent_ns=1_700_000_000_030_000_000,
    last_seq=41,
    pairs_per_second=8.6,
    matches=2,
    latency_ns=9_000_000,
    skew_ns=4_000_000,
    cameras={
        "visible": _CAMERA | {"size": [1280, 960], "frames": 141, "dropped": {"unpaired": 99}},
        "thermal": _CAMERA | {"size": [640, 480], "frames": 43, "dropped": {"corrupt": 1}},
    },
    scorer="dense",
    device="cpu",
    model_id="dense-0a1b2c3d",
    calibration_id="a1b2c3d4e5f6",
    calibration={
        "homography": [[0.5, 0.0, 0.0], [0.0, 0.5, 0.0], [0.0, 0.0, 1.0]],
        "visible_size": [1280, 960],
        "thermal_size": [640, 480],
    },
    alignment={"state": "ok", "origin": "file", "drift_px": 0.25},
)
_RANDOM = np.random.default_rng(0)
PAIR = Pair(
    Frame(_RANDOM.integers(0, 2**8, (96, 128, 3), np.uint8), 140, 0),
    Frame(_RANDOM.integers(0, 2**14, (48, 64), np.uint16), 42, 0),
)
_CALIBRATION = replace(Calibration.from_dict(STATUS.calibration), epipole=(1, 0, 0))
COMPLETE_MATCHES = replace(  # has every optional field
    MATCHES,
    track_id=np.array([7, 2**31]),
    sigma_px=np.array([0.5, 1.25], np.float32),
    position_xyz=np.array([[1, -2, 8.5], [np.nan] * 3], np.float32),
    calibration=_CALIBRATION,
    registration=Registration(
        _CALIBRATION, _RANDOM.random((6, 8, 3), np.float32), np.diag([80.0, 80, 1])
    ),
    visible_image=PAIR.visible.image,
    thermal_image=PAIR.thermal.image,
)


def assert_messages_equal(actual, expected):
    assert type(actual) is type(expected)
    for name in (spec.name for spec in fields(expected)):
        value, expected_value = getattr(actual, name), getattr(expected, name)
        if isinstance(expected_value, Registration):
            assert_messages_equal(value, expected_value)
        elif isinstance(expected_value, np.ndarray):
            np.testing.assert_array_equal(value, expected_value, name, strict=True)
        else:
            assert value == expected_value, name
