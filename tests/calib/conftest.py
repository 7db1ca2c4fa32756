import pytest

from crossband import Matcher
from crossband.calib.methods.automatic import AutomaticCalibrator


@pytest.fixture(scope="session")
def matcher():
    return Matcher()


@pytest.fixture
def calibrator(matcher):
    return AutomaticCalibrator.from_matcher(matcher)
