"""A ROS 2 node that feeds two image topics to the daemon, and republishes its matches.

    crossband run --visible tcp://127.0.0.1:5758 --thermal tcp://127.0.0.1:5759
    python3 crossband_node.py --ros-args -r visible:=/camera/image_raw -r thermal:=/boson/image_raw

It needs only the torch-free install of crossband. See docs/ros.md.
"""

import time
from contextlib import suppress
from functools import cache
from typing import Any

import rclpy
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rosidl_runtime_py.utilities import get_message

from crossband import CrossbandError, FrameSender, Subscriber
from crossband.frames import MODALITIES
from crossband.ros import images, messages
from crossband.wire import DEFAULT_ENDPOINT, MatchMessage

ENDPOINTS = {"visible": "tcp://127.0.0.1:5758", "thermal": "tcp://127.0.0.1:5759"}
POLL_SECONDS = 0.005
MAX_CACHED_HEADERS = 256
IMAGE_QUEUE_DEPTH = 5
RELIABILITIES = "auto", "reliable", "best_effort"

get_message_type = cache(get_message)


def create_message(type_name: str, /, **fields: Any) -> Any:
    return get_message_type(type_name)(**fields)


class ImageForwarder:
    """Sends one topic's images to the daemon, and caches their headers by frame number."""

    def __init__(self, node: Node, topic: str, reliability: str) -> None:
        self._node, self._topic, self._reliability = node, topic, reliability
        is_compressed = node.declare_parameter(f"{topic}_compressed", False).value
        self._type = get_message_type(images.COMPRESSED if is_compressed else images.RAW)
        endpoint = node.declare_parameter(f"{topic}_endpoint", ENDPOINTS[topic]).value
        self._sender = FrameSender(endpoint)
        self.headers: dict[int, Any] = {}
        # Not from 0, or matches from before a restart would get the wrong headers.
        self._number = time.time_ns() // 1_000_000
        self._subscription = self._policy = None
        self.update_subscription()

    def update_subscription(self) -> None:
        """Best effort loses most large images, but reliable gets none from a best-effort topic."""
        is_reliable = self._reliability != "best_effort"
        if self._reliability == "auto":
            publishers = self._node.get_publishers_info_by_topic(self._topic)
            offered = [publisher.qos_profile.reliability for publisher in publishers]
            is_reliable = ReliabilityPolicy.BEST_EFFORT not in offered
        policy = ReliabilityPolicy.RELIABLE if is_reliable else ReliabilityPolicy.BEST_EFFORT
        if policy != self._policy:
            if self._subscription is not None:
                self._node.destroy_subscription(self._subscription)
            self._policy, qos = policy, QoSProfile(depth=IMAGE_QUEUE_DEPTH, reliability=policy)
            subscribe = self._node.create_subscription
            self._subscription = subscribe(self._type, self._topic, self._send_image, qos)

    def _send_image(self, message: Any) -> None:
        self._number += 1
        self.headers[self._number] = message.header
        self.headers.pop(self._number - MAX_CACHED_HEADERS, None)
        try:
            time_ns = images.get_timestamp_ns(message) or None
            self._sender.send(images.to_image(message, keep_yuyv=True), time_ns, self._number)
        except CrossbandError as error:
            self._node.get_logger().warning(f"{self._topic}: {error}", throttle_duration_sec=5.0)


class CrossbandNode(Node):
    def __init__(self) -> None:
        super().__init__("crossband")
        # With `frames`, the daemon owns the cameras and this node publishes their images.
        frames = self.declare_parameter("frames", False).value
        registration = self.declare_parameter("registration", False).value
        reliability = self.declare_parameter("reliability", "auto").value
        if reliability not in RELIABILITIES:
            raise ValueError(f"reliability must be one of {RELIABILITIES}, not {reliability!r}")
        endpoint = self.declare_parameter("endpoint", DEFAULT_ENDPOINT).value
        self._daemon = Subscriber(endpoint, frames=frames, registration=registration)
        self._forwarders = {
            modality: ImageForwarder(self, modality, reliability)
            for modality in (() if frames else MODALITIES)
        }
        self._topic_publishers = {
            topic: self._advertise_topic(type_name, f"~/{topic}")
            for topic, type_name in messages.TOPIC_TYPES.items()
        }
        self._diagnostics = self._advertise_topic(messages.DIAGNOSTICS, "/diagnostics")
        self.create_timer(POLL_SECONDS, self._poll_daemon)
        self.create_timer(1.0, self._publish_diagnostics)
        for forwarder in self._forwarders.values():
            self.create_timer(1.0, forwarder.update_subscription)

    def _advertise_topic(self, type_name: str, topic: str) -> Any:
        return self.create_publisher(get_message_type(type_name), topic, 10)

    def _poll_daemon(self) -> None:
        while matches := self._daemon.recv(timeout=0):
            self._publish_matches(matches)

    def _publish_matches(self, matches: MatchMessage) -> None:
        """Under the images' own headers, so that message_filters can join them exactly."""
        headers = {
            modality: forwarder.headers.get(getattr(matches, f"{modality}_frame"))
            for modality, forwarder in self._forwarders.items()
        } or messages.build_headers(create_message, matches.visible_time_ns, matches.skew_ns)
        if None in headers.values():
            return
        for topic, publisher in self._topic_publishers.items():
            if topic == "matches" or publisher.get_subscription_count():
                content = messages.build_topic_message(create_message, topic, matches, headers)
                if content is not None:
                    publisher.publish(content)

    def _publish_diagnostics(self) -> None:
        status, now_ns = self._daemon.status, self.get_clock().now().nanoseconds
        rig, state, values = "", "no_daemon", {}
        if status and self._daemon.alive:
            rig, state = status.rig, status.state
            values = {"detail": status.detail, "drift_px": status.alignment.get("drift_px")}
        self._diagnostics.publish(
            messages.build_diagnostics(create_message, now_ns, rig, state, values)
        )


def main() -> None:
    rclpy.init()
    with suppress(KeyboardInterrupt, ExternalShutdownException):
        rclpy.spin(CrossbandNode())
    rclpy.try_shutdown()


if __name__ == "__main__":
    main()
