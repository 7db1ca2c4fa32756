"""Find the same points in a visible and a thermal camera."""

from importlib import import_module
from typing import TYPE_CHECKING

from crossband.errors import CrossbandError

if TYPE_CHECKING:
    from crossband.calib.formats import load_calibration
    from crossband.calib.methods.rig import estimate_calibration
    from crossband.client import Subscriber
    from crossband.geometry import Calibration
    from crossband.mapping import Mapper
    from crossband.match_logs import read_matches
    from crossband.models.matching.matcher import Matcher
    from crossband.models.matching.matches import Matches
    from crossband.models.matching.tracking import Tracker
    from crossband.registration import Registration, RegistrationFilter
    from crossband.sender import FrameSender

__version__ = "0.2.0"
__all__ = [
    "Calibration",
    "CrossbandError",
    "FrameSender",
    "Mapper",
    "Matcher",
    "Matches",
    "Registration",
    "RegistrationFilter",
    "Subscriber",
    "Tracker",
    "estimate_calibration",
    "load_calibration",
    "read_matches",
]

# Loaded on first use, so that a subscriber never imports torch or OpenCV.
_MODULES = {
    "Calibration": "geometry",
    "FrameSender": "sender",
    "Mapper": "mapping",
    "Matcher": "models.matching.matcher",
    "Matches": "models.matching.matches",
    "Registration": "registration",
    "RegistrationFilter": "registration",
    "Subscriber": "client",
    "Tracker": "models.matching.tracking",
    "estimate_calibration": "calib.methods.rig",
    "load_calibration": "calib.formats",
    "read_matches": "match_logs",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
