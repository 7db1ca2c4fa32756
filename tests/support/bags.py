"""ROS messages and bags, made with rosbags."""

import cv2
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

ROS1, ROS2 = get_typestore(Stores.ROS1_NOETIC), get_typestore(Stores.ROS2_HUMBLE)
START_NS, STEP_NS = 1_700_000_000 * 10**9, 40_000_000
VISIBLE, THERMAL = "/camera/image_raw", "/thermal/image_raw"


def make_header(time_ns, store=ROS2, frame_id="camera"):
    timestamp = store.types["builtin_interfaces/msg/Time"](*divmod(time_ns, 10**9))
    extra = {"seq": 0} if store is ROS1 else {}
    return store.types["std_msgs/msg/Header"](stamp=timestamp, frame_id=frame_id, **extra)


def make_image_message(pixels, encoding=None, time_ns=0, store=ROS2, padding=0, big_endian=False):
    encoding = encoding or ("bgr8" if pixels.ndim == 3 else f"mono{8 * pixels.itemsize}")
    ordered = pixels.astype(pixels.dtype.newbyteorder(">" if big_endian else "<"), order="C")
    rows = ordered.reshape(len(pixels), -1).view(np.uint8)
    rows = np.pad(rows, [(0, 0), (0, padding)], constant_values=77)
    return store.types["sensor_msgs/msg/Image"](
        make_header(time_ns, store),
        *pixels.shape[:2],
        encoding,
        big_endian,
        len(rows[0]),
        rows.ravel(),
    )


def make_compressed_message(pixels, format_name="png", time_ns=0, store=ROS2, prefix=b""):
    data = prefix + cv2.imencode(".png" if "png" in format_name else ".jpg", pixels)[1].tobytes()
    return store.types["sensor_msgs/msg/CompressedImage"](
        make_header(time_ns, store), format_name, np.frombuffer(data, np.uint8)
    )


def get_typestore_for(storage_format):
    return ROS1 if storage_format.startswith("ros1") else ROS2


def write_bag(path, entries, storage_format="mcap"):
    """entries: (topic, recording time, message). storage_format: STORAGE[-COMPRESSION]."""
    storage, _, compression = storage_format.upper().partition("-")
    if storage == "ROS1":
        writer, serialize = rosbag1.Writer(path.with_suffix(".bag")), ROS1.serialize_ros1
        if compression:
            writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    else:
        plugin = rosbag2.StoragePlugin[storage]
        writer = rosbag2.Writer(path, version=8, storage_plugin=plugin)
        serialize = ROS2.serialize_cdr
        if compression:
            mode = rosbag2.CompressionMode[compression]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for topic, recorded_ns, message in sorted(entries, key=lambda entry: entry[1]):
            name = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(
                    topic, name, typestore=get_typestore_for(storage_format)
                )
            writer.write(connections[topic], recorded_ns, serialize(message, name))
    return writer.path


def write_rig_bag(path, rig, count, storage_format="mcap", topics=(VISIBLE, THERMAL)):
    """The thermal images reach the recorder two frames recorded_ns, as from a slow driver."""
    entries, store = [], get_typestore_for(storage_format)
    for number in range(count):
        timestamp = START_NS + number * STEP_NS
        entries.append(
            (
                topics[0],
                timestamp,
                make_image_message(rig.render_visible(number), None, timestamp, store),
            )
        )
        recorded_ns = timestamp + 2 * STEP_NS
        entries.append(
            (
                topics[1],
                recorded_ns,
                make_image_message(rig.render_thermal(number), None, timestamp + 10**6, store),
            )
        )
    return write_bag(path, entries, storage_format)
