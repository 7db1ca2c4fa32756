import json
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from messages import COMPLETE_MATCHES, MATCHES, STATUS, assert_messages_equal

from crossband import CrossbandError, wire
from crossband.match_logs import encode_json_line

ROOT = Path(__file__).parents[2]
IMAGE = np.array([[1, 2, 3], [256, 512, 65535]], np.uint16)
GOLDEN = {
    "matches": wire.encode(MATCHES),
    "status": wire.encode(STATUS),
    "frame": wire.encode_frame(IMAGE, 7, 1_700_000_000_000_000_000),
}
DECODERS = wire.decode, wire.decode_frame
ANY_VALUE = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=8)
    | st.binary(max_size=24),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


def encode_modified(kind, **changes):
    topic, body = wire.unpack(GOLDEN[kind])
    return wire.pack(topic, body | changes)


@pytest.mark.parametrize("kind", GOLDEN)
def test_the_bytes_on_the_wire_are_pinned(kind):
    assert GOLDEN[kind] == (ROOT / f"tests/golden/{kind}.v1.bin").read_bytes()


def test_a_message_reads_with_msgpack_alone():
    topic, _, packed = GOLDEN["matches"].partition(b" ")
    body = msgpack.unpackb(packed)
    assert topic == b"matches/mast" and body["schema"] == 1
    assert np.frombuffer(body["thermal_xy"], "<f4").tolist() == [5.0, 10.25, 150.5, 100.0]
    assert list(json.loads(encode_json_line(MATCHES))) == list(body)


def test_messages_round_trip():
    assert wire.decode(GOLDEN["status"]) == STATUS
    assert encode_json_line(wire.decode(GOLDEN["matches"])) == encode_json_line(MATCHES)


def test_every_optional_field_round_trips():
    parts = wire.encode_parts("client/1/frames/mast", COMPLETE_MATCHES)
    assert len(parts) == 3
    assert_messages_equal(wire.decode(*map(bytes, parts)), COMPLETE_MATCHES)


@given(st.sampled_from(["track_id", "position_xyz", "calibration", "registration"]), ANY_VALUE)
def test_a_corrupt_optional_field_gives_a_valid_message_or_a_crossband_error(name, value):
    topic, body = wire.unpack(wire.encode(COMPLETE_MATCHES))
    with suppress(CrossbandError):
        message = wire.decode(wire.pack(topic, body | {name: value}))
        assert message.track_id is None or message.track_id.shape == (2,)


def test_the_docs_list_every_field():
    page = (ROOT / "docs/wire-format.md").read_text()
    names = {spec.name for kind in (MATCHES, STATUS) for spec in fields(kind)}
    assert not {name for name in names | set(wire.State.__args__) if f"`{name}`" not in page}


def test_new_fields_are_ignored_and_a_new_schema_is_refused():
    assert wire.decode(encode_modified("matches", future_field=1)).seq == MATCHES.seq
    with pytest.raises(CrossbandError, match="schema 2"):
        wire.decode(encode_modified("matches", schema=2))


@given(
    st.sampled_from(["u1", "<u2", ">u2", "f4"]).flatmap(
        lambda dtype: arrays.arrays(dtype, st.sampled_from([(1, 1), (3, 5), (4, 2, 3), (2, 2, 4)]))
    )
)
def test_frames_round_trip(image):
    decoded, number, time_ns = wire.decode_frame(wire.encode_frame(image[:, ::-1], 3, None))
    assert np.array_equal(decoded, image[:, ::-1], equal_nan=True)
    assert (number, time_ns) == (3, None)


@given(st.sampled_from(list(GOLDEN)), st.data())
def test_a_truncated_message_is_rejected(kind, data):
    length = data.draw(st.integers(0, len(GOLDEN[kind]) - 1))
    for decoder in DECODERS:
        with pytest.raises(CrossbandError):
            decoder(GOLDEN[kind][:length])


@given(st.sampled_from(list(GOLDEN)), st.data(), ANY_VALUE)
def test_corruption_gives_a_valid_message_or_a_crossband_error(kind, data, value):
    flipped = bytearray(GOLDEN[kind])
    flipped[data.draw(st.integers(0, len(flipped) - 1))] = data.draw(st.integers(0, 255))
    field = data.draw(st.sampled_from(list(wire.unpack(GOLDEN[kind])[1])))
    for corrupt in (bytes(flipped), encode_modified(kind, **{field: value})):
        with suppress(CrossbandError):
            message = wire.decode(corrupt)
            assert message.kind == "status" or message.visible_xy.shape == (len(message.score), 2)
        with suppress(CrossbandError):
            assert wire.decode_frame(corrupt)[0].size


def test_a_message_that_would_expand_in_memory_is_rejected():
    with pytest.raises(CrossbandError, match="over the limit"):
        wire.decode_frame(encode_modified("frame", width=60_000, height=60_000))
    with pytest.raises(CrossbandError, match="not a crossband message"):
        wire.decode_frame(encode_modified("frame", extra=[[[]] * 200] * 200))
