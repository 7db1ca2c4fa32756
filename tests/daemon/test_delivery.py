"""What subscribers of different speeds receive from a publisher, through real sockets."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import zmq
from messages import COMPLETE_MATCHES, MATCHES, PAIR, STATUS, assert_messages_equal
from processes import TIMEOUT_SECONDS, find_free_endpoint, wait_until

from crossband import Subscriber, transport
from crossband.daemon.outputs.publisher import Publisher
from crossband.frames import Frame, Pair
from crossband.keys import ServerKeys, create_key_pair

POINTS = np.zeros((1000, 2), np.float32)
LARGE_MATCHES = replace(MATCHES, visible_xy=POINTS, thermal_xy=POINTS, score=POINTS[:, 0])
LARGE_PAIR = Pair(Frame(np.zeros((1080, 1920, 3), np.uint8), 0, 0), PAIR.thermal)
NO_EXTRAS = {"registration": None, "visible_image": None, "thermal_image": None}


def open_publisher(endpoint=None, keys=None, **options):
    endpoint = endpoint or find_free_endpoint()
    return closing(Publisher(endpoint, "mast", keys, threading.Event(), **options))


def wait_for_previews(publisher, subscriber):
    """Subscriptions arrive in order, so all of the subscriber's have then been applied."""
    subscriber.want_previews()
    wait_until(lambda: publisher.has_subscriber("preview", explicit=True))
    subscriber.want_previews(False)
    wait_until(lambda: not publisher.has_subscriber("preview", explicit=True))


def test_a_stalled_subscriber_does_not_block_and_resumes_with_a_recent_message():
    resumed = threading.Event()
    with open_publisher() as publisher, Subscriber(publisher.endpoint) as subscriber:
        publisher.wait_for_subscriber()
        for seq in range(4000):  # more than all queues hold
            publisher.write(replace(LARGE_MATCHES, seq=seq), PAIR)

        def keep_publishing():
            while not resumed.wait(0.02):
                publisher.write(replace(LARGE_MATCHES, seq=4000, sent_ns=time.time_ns()), PAIR)

        (thread := threading.Thread(target=keep_publishing)).start()
        newest = subscriber.latest()
        resumed.set()
        thread.join()
    assert newest.seq == 4000 and subscriber.lost > 0


@pytest.mark.parametrize(
    ("scheme", "frames", "count"), [("tcp", False, 2500), ("ipc", False, 1005), ("tcp", True, 30)]
)
def test_a_lossless_publisher_delivers_everything_to_a_subscriber_that_pauses(
    tmp_path, scheme, frames, count
):
    """Of 1005 messages, the last few wait in the kernel when the publisher has sent all."""
    endpoint = find_free_endpoint() if scheme == "tcp" else f"ipc://{tmp_path}/rig"

    def publish_all():
        with open_publisher(endpoint, lossless=True) as publisher:
            publisher.wait_for_subscriber()
            for seq in range(count):
                publisher.write(replace(LARGE_MATCHES, seq=seq), LARGE_PAIR)
            status = replace(STATUS, state="finished", mode="replay", last_seq=count - 1)
            publisher.send_final_status(status)

    with ThreadPoolExecutor() as pool, Subscriber(endpoint, frames=frames) as subscriber:
        publishing = pool.submit(publish_all)
        time.sleep(2)
        received = []
        while message := subscriber.recv(timeout=10):
            received.append(message.seq)
        publishing.result(TIMEOUT_SECONDS)
    assert received == list(range(count)) and subscriber.finished


def test_a_subscriber_filters_by_rig_and_survives_a_live_daemons_exit():
    endpoint = find_free_endpoint()
    with Subscriber(endpoint, rig="mast") as subscriber:
        for run_id in ("first", "second"):
            with open_publisher(endpoint) as publisher:
                wait_until(lambda: subscriber.recv(0) or publisher.has_subscriber("matches"))
                publisher.write(replace(MATCHES, rig="mast2"), PAIR)
                publisher.write(replace(MATCHES, run_id=run_id), PAIR)
                publisher.send_final_status(replace(STATUS, run_id=run_id, state="finished"))
            assert next(iter(subscriber)).run_id == run_id
    assert subscriber.lost == 0


def test_a_new_subscriber_gets_a_status_before_its_first_matches():
    with open_publisher() as publisher, Subscriber(publisher.endpoint) as subscriber:
        publisher.get_status = lambda: STATUS
        publisher.wait_for_subscriber()
        publisher.write(MATCHES, PAIR)
        assert subscriber.recv_any(TIMEOUT_SECONDS) == STATUS


@pytest.mark.parametrize("frames", [False, True])
@pytest.mark.parametrize("registration", [False, True])
def test_extras_are_computed_for_and_sent_to_only_those_who_ask(frames, registration):
    with (
        open_publisher() as publisher,
        Subscriber(publisher.endpoint) as plain,
        Subscriber(publisher.endpoint, frames=frames, registration=registration) as subscriber,
    ):
        wait_for_previews(publisher, plain)
        wait_for_previews(publisher, subscriber)
        assert publisher.needs_registration == registration
        message = replace(COMPLETE_MATCHES, visible_image=None, thermal_image=None)
        publisher.write(message, PAIR)
        expected = COMPLETE_MATCHES if frames else message
        expected = expected if registration else replace(expected, registration=None)
        assert_messages_equal(subscriber.recv(TIMEOUT_SECONDS), expected)
        assert_messages_equal(plain.recv(TIMEOUT_SECONDS), replace(message, **NO_EXTRAS))
        subscriber.close()
        wait_until(lambda: not publisher.needs_registration)


def test_a_stalled_frame_subscriber_is_queued_few_frames_and_delays_no_other():
    with (
        open_publisher() as publisher,
        Subscriber(publisher.endpoint, frames=True) as stalled,
        Subscriber(publisher.endpoint, frames=True) as reading,
        zmq.Context() as context,
        context.socket(zmq.SUB) as catch_all,
    ):
        wait_for_previews(publisher, stalled)
        wait_for_previews(publisher, reading)
        catch_all.connect(publisher.endpoint)
        catch_all.subscribe("")
        wait_until(lambda: publisher.has_subscriber("matches"))
        for seq in range(20):
            publisher.write(replace(MATCHES, seq=seq), LARGE_PAIR)
            message = reading.recv(TIMEOUT_SECONDS)
            assert message.seq == seq and message.visible_image.flags.writeable
            assert catch_all.recv().startswith(b"matches/")
            wait_for_previews(publisher, reading)  # and so its acknowledgment
        assert [message.seq for message in iter(lambda: stalled.recv(0.3), None)] == [0, 1, 2, 3, 4]
        publisher.write(replace(MATCHES, seq=20), LARGE_PAIR)
        assert stalled.recv(TIMEOUT_SECONDS).seq == 20 and stalled.lost == 15


@pytest.mark.parametrize(
    ("endpoint", "expected"),
    [
        ("tcp://127.0.0.1:5757", True),
        ("tcp://[::1]:5757", True),
        ("ipc:///run/rig", True),
        ("tcp://0.0.0.0:5757", False),
        ("tcp://[::]:5757", False),
        ("tcp://192.0.2.7:5757", False),
    ],
)
def test_only_loopback_and_ipc_are_local(endpoint, expected):
    assert transport.is_local_endpoint(endpoint) == expected


@pytest.mark.parametrize(
    ("policy", "is_local", "has_keys", "expected"),
    [
        ("auto", True, False, True),
        ("auto", False, False, False),
        ("auto", False, True, True),
        ("on", False, False, True),
        ("off", True, False, False),
    ],
)
def test_publish_images_governs_frames_and_previews(
    tmp_path, monkeypatch, policy, is_local, has_keys, expected
):
    monkeypatch.setattr(transport, "is_local_endpoint", lambda endpoint: is_local)
    server, client = (create_key_pair(tmp_path / name) for name in ("server", "client"))
    server_keys = ServerKeys.load(server[1], client[0]) if has_keys else None
    client_keys = (server[0], client[1]) if has_keys else ()
    with (
        open_publisher(keys=server_keys, publish_images=policy) as publisher,
        Subscriber(publisher.endpoint, None, *client_keys, frames=True) as subscriber,
    ):
        subscriber.want_previews()
        wait_until(lambda: publisher.has_subscriber("preview"))
        publisher.wait_for_subscriber()
        publisher.write(MATCHES, PAIR)
        publisher.send_status(STATUS)
        assert (subscriber.recv(TIMEOUT_SECONDS).thermal_image is not None) == expected
        assert subscriber.recv_any(TIMEOUT_SECONDS).kind == ("preview" if expected else "status")
