"""Matches as ROS 2 messages: in MCAP files, and from the example node."""

import json
import runpy
import sys
import threading
from collections import defaultdict
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import bags
import cv2
import numpy as np
import pytest
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory
from messages import COMPLETE_MATCHES, MATCHES, PAIR
from processes import ROOT, find_free_endpoint, run_crossband, wait_until
from synthetic_video import RIG, write_image_recording

from crossband.daemon.outputs.mcap_output import McapFile
from crossband.daemon.outputs.publisher import Publisher
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.frames import Frame, Pair
from crossband.ros.images import get_timestamp_ns, to_image
from crossband.ros.mcap_logs import create_message

GOLDEN = ROOT / "tests/golden/matches.v1.mcap"
TYPES = {
    "/crossband/metadata": "std_msgs/msg/String",
    "/crossband/matches": "sensor_msgs/msg/PointCloud2",
    "/crossband/diagnostics": "diagnostic_msgs/msg/DiagnosticArray",
    "/crossband/visible/image/compressed": "sensor_msgs/msg/CompressedImage",
    "/crossband/thermal/image/compressed": "sensor_msgs/msg/CompressedImage",
    "/crossband/visible/matches": "visualization_msgs/msg/ImageMarker",
    "/crossband/thermal/matches": "visualization_msgs/msg/ImageMarker",
}


def read_mcap(path):
    """With Foxglove's own Python reader, from the schemas in the file and nothing else."""
    topics = defaultdict(list)
    with path.open("rb") as file:
        reader = make_reader(file, validate_crcs=True, decoder_factories=[DecoderFactory()])
        assert reader.get_header().profile == "ros2"
        for schema, channel, _, message in reader.iter_decoded_messages():
            assert TYPES[channel.topic] == schema.name
            topics[channel.topic.removeprefix("/crossband/")].append(message)
    return topics


def parse_point_cloud(cloud):
    layout = {field.name: ("<f4", field.offset) for field in cloud.fields if field.datatype == 7}
    return np.frombuffer(bytes(cloud.data), np.dtype(layout), cloud.width)


def compute_median_error(cloud, number):
    table = parse_point_cloud(cloud)
    truth = RIG.compute_true_thermal_xy(np.column_stack([table["x"], table["y"]]), number)
    return np.nanmedian(
        np.hypot(table["thermal_x"] - truth[:, 0], table["thermal_y"] - truth[:, 1])
    )


def write_golden(path):
    sizes = MATCHES.visible_size, MATCHES.thermal_size
    file = McapFile(path)
    file.write(MATCHES, Pair(*(Frame(np.zeros(size[::-1], np.uint8), 0, 0) for size in sizes)))
    file.close()
    return path


def test_the_topics_of_version_1_keep_their_layout(tmp_path):
    topics, golden = read_mcap(write_golden(tmp_path / "now.mcap")), read_mcap(GOLDEN)
    assert len(topics) == len(TYPES)
    assert all(repr(topics[name]) == repr(golden[name]) for name in golden if "image" not in name)
    assert parse_point_cloud(topics["matches"][0]).tolist() == [
        (10, 20.5, 0, 5, 10.25, 0.75),
        (301, 200, 0, 150.5, 100, 0.5),
    ]
    (marker,), (image,) = topics["thermal/matches"], topics["thermal/image/compressed"]
    assert [(point.x, point.y) for point in marker.points] == [(5.5, 10.75), (151, 100.5)]
    assert get_timestamp_ns(marker) == get_timestamp_ns(image) == MATCHES.thermal_time_ns


def test_replay_writes_an_mcap_with_monotonic_timestamps(tmp_path):
    for clip in ("a", "b"):
        write_image_recording(tmp_path / "clips" / clip, 2)
    result = run_crossband("replay", tmp_path / "clips", "--output", tmp_path / "out.mcap")
    assert result.returncode == 0, result.stderr
    topics = read_mcap(tmp_path / "out.mcap")
    assert {len(messages) for messages in topics.values()} == {4}
    assert (np.diff([get_timestamp_ns(cloud) for cloud in topics["matches"]]) > 0).all()
    assert all(
        compute_median_error(cloud, n % 2) < 1.5 for n, cloud in enumerate(topics["matches"])
    )
    assert cv2.PSNR(to_image(topics["visible/image/compressed"][3]), RIG.render_visible(1)) > 25
    assert len(list(open_recording(tmp_path / "out.mcap"))) == 4  # and rosbags reads it too


class FakeNode:
    """As much of rclpy's Node as the example uses. What is published must serialize."""

    def __init__(self, name):
        self.callbacks, self.timers, self.published = {}, [], defaultdict(list)
        self.logger, self.reliabilities = Mock(), {}
        self.offered = {"visible": [], "thermal": []}

    def get_publishers_info_by_topic(self, topic):
        return [Mock(qos_profile=Mock(reliability=policy)) for policy in self.offered[topic]]

    def destroy_subscription(self, topic):
        del self.callbacks[topic]

    def declare_parameter(self, name, default):
        return SimpleNamespace(value=self.parameters.get(name, default))

    def create_subscription(self, type_name, topic, callback, qos):
        assert topic not in self.callbacks
        self.callbacks[topic], self.reliabilities[topic] = callback, qos.reliability
        return topic

    def create_publisher(self, type_name, topic, depth):
        def publish(message):
            (name,) = type_name.args
            data = bags.ROS2.serialize_cdr(message, name)
            self.published[topic].append(bags.ROS2.deserialize_cdr(data, name))

        return SimpleNamespace(publish=publish, get_subscription_count=lambda: 1)

    def create_timer(self, seconds, callback):
        self.timers.append(callback)

    def get_logger(self):
        return self.logger

    def get_clock(self):
        return SimpleNamespace(now=lambda: SimpleNamespace(nanoseconds=5))


@pytest.fixture
def node_class(monkeypatch):
    ros = Mock(Node=FakeNode, get_message=lambda type_name: partial(create_message, type_name))
    ros.QoSProfile = SimpleNamespace
    ros.ReliabilityPolicy = SimpleNamespace(RELIABLE="reliable", BEST_EFFORT="best_effort")
    modules = "rclpy", "rclpy.executors", "rclpy.node", "rclpy.qos", "rosidl_runtime_py.utilities"
    for name in modules:
        monkeypatch.setitem(sys.modules, name, ros)
    return runpy.run_path(ROOT / "examples/ros2/crossband_node.py")["CrossbandNode"]


def test_the_node_forwards_images_and_publishes_matches_with_their_headers(
    node_class, start_daemon
):
    visible, thermal = find_free_endpoint(), find_free_endpoint()
    daemon = start_daemon("run", "--visible", visible, "--thermal", thermal)
    node_class.parameters = {"visible_endpoint": visible, "thermal_endpoint": thermal}
    node_class.parameters |= {"endpoint": daemon.endpoint, "thermal_compressed": True}
    node, numbers = node_class(), iter(range(10**6))

    def spin_once():
        number = next(numbers)
        timestamp = (100 + number) * bags.STEP_NS  # simulated time
        node.callbacks["visible"](
            bags.make_image_message(RIG.render_visible(number)[..., ::-1], "rgb8", timestamp)
        )
        node.callbacks["thermal"](
            bags.make_compressed_message(RIG.render_thermal(number), "png", timestamp)
        )
        for timer in node.timers:
            timer()
        states = [report.status[0].message for report in node.published["/diagnostics"]]
        return "ok" in states and [cloud for cloud in node.published["~/matches"] if cloud.width]

    cloud = wait_until(spin_once)[-1]
    assert cloud.header.frame_id == "camera"
    assert compute_median_error(cloud, get_timestamp_ns(cloud) // bags.STEP_NS - 100) < 1.5
    assert cloud.width in [len(marker.points) for marker in node.published["~/thermal/matches"]]
    assert {"sigma_px", "track_id"} < {field.name for field in cloud.fields}
    first = node.published["/diagnostics"][0].status[0]
    assert (first.level, first.message) == (2, "no_daemon")
    node.callbacks["visible"](bags.make_image_message(RIG.render_thermal(0), "y12"))
    assert "y12" in node.logger.warning.call_args[0][0]


@pytest.mark.parametrize(
    ("parameter", "offered", "expected"),
    [
        ("auto", ["reliable"], "reliable"),
        ("auto", ["reliable", "best_effort"], "best_effort"),
        ("best_effort", ["reliable"], "best_effort"),
        ("reliable", ["best_effort"], "reliable"),
    ],
)
def test_the_node_matches_a_later_publishers_reliability(node_class, parameter, offered, expected):
    names = "endpoint", "visible_endpoint", "thermal_endpoint"
    node_class.parameters = dict.fromkeys(names, "inproc://unused") | {"reliability": parameter}
    node = node_class()
    node.offered["visible"] = offered
    for timer in node.timers:
        timer()
    assert node.reliabilities["visible"] == expected


def test_the_node_publishes_frames_positions_and_registration(node_class):
    endpoint = find_free_endpoint()
    node_class.parameters = {"endpoint": endpoint, "frames": True, "registration": True}
    node = node_class()
    with closing(Publisher(endpoint, "mast", None, threading.Event())) as publisher:
        wait_until(lambda: publisher.needs_registration)
        publisher.write(COMPLETE_MATCHES, PAIR)
        wait_until(lambda: node.timers[0]() or node.published["~/matches"])
    topics = {topic.removeprefix("~/"): sent[0] for topic, sent in node.published.items()}
    assert not node.callbacks
    assert np.array_equal(to_image(topics["thermal/image"]), PAIR.thermal.image)
    assert np.array_equal(to_image(topics["registration"]), COMPLETE_MATCHES.registration.field)
    assert parse_point_cloud(topics["points"])["z"][0] == 8.5 and not topics["points"].is_dense
    assert json.loads(topics["metadata"].data)["calibration"]["epipole"] == [1, 0, 0]
