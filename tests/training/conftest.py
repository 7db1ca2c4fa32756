"""Fixtures of the training tests."""

import pytest
import torch
from synthetic_video import write_image_recording

from crossband.cli.commands.train import DatasetSettings, open_samples
from crossband.simulation.rig import SimulatedRig

RIG = SimulatedRig(visible_size=(320, 240), thermal_size=(320, 240), parallax=0)


@pytest.fixture(scope="session")
def recording(tmp_path_factory):
    return write_image_recording(tmp_path_factory.mktemp("data") / "street", 6, RIG)


@pytest.fixture(scope="session")
def samples(recording):
    with open_samples(DatasetSettings(data=[recording])) as listed:
        yield listed


@pytest.fixture(autouse=True)
def use_one_thread(monkeypatch):
    """OpenMP's threads spin, which is slow on a busy machine."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
