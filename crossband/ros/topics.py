"""Selecting the two cameras among a bag's topics."""

import re
from collections.abc import Callable, Mapping

from crossband.errors import CrossbandError

THERMAL_TOPIC = re.compile(
    r"therm|lwir|mwir|infrared|boson|lepton|(?<![a-z])(n?ir|tau)(?![a-z])", re.I
)
_DEPTH_TOPIC = re.compile(r"(?<!compressed)depth|disparity", re.I)


def select_topics(
    image_counts: Mapping[str, int],
    visible: str,
    thermal: str,
    is_radiometric: Callable[[str], bool],
) -> tuple[str, str]:
    """Returns the given topics, and in place of an empty one the only topic that fits."""
    visible = _resolve_topic("visible", visible, image_counts)
    thermal = _resolve_topic("thermal", thermal, image_counts)
    if visible and visible == thermal:
        raise CrossbandError(f"--visible and --thermal are both {visible}")
    # In reverse order, a raw topic replaces its compressed version.
    cameras = {_get_base_topic(topic): topic for topic in sorted(image_counts, reverse=True)}
    given = _get_base_topic(visible), _get_base_topic(thermal)
    candidates = [
        topic
        for base_topic, topic in cameras.items()
        if base_topic not in given and not _DEPTH_TOPIC.search(topic)
    ]
    thermals = list(filter(THERMAL_TOPIC.search, candidates))
    if not thermals and not thermal:
        is_only_one_left = visible and len(candidates) == 1
        thermals = candidates if is_only_one_left else list(filter(is_radiometric, candidates))
    visibles = [visible] if visible else [topic for topic in candidates if topic not in thermals]
    thermals = [thermal] if thermal else thermals
    if len(visibles) != 1 or len(thermals) != 1:
        raise CrossbandError(
            "name the cameras with --visible TOPIC and --thermal TOPIC; "
            + _describe_topics(image_counts)
        )
    return visibles[0], thermals[0]


def _resolve_topic(modality: str, name: str, image_counts: Mapping[str, int]) -> str:
    if not name:
        return ""
    for topic in image_counts:
        if topic.strip("/") == name.strip("/ "):
            return topic
    raise CrossbandError(
        f"--{modality} {name} is not an image topic; {_describe_topics(image_counts)}"
    )


def _get_base_topic(topic: str) -> str:
    return re.sub(r"/compressed(Depth)?$", "", topic)


def _describe_topics(image_counts: Mapping[str, int]) -> str:
    topics = (f"{topic} ({count} images)" for topic, count in sorted(image_counts.items()))
    return "it has " + ", ".join(topics)
