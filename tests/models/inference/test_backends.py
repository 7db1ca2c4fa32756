"""Batched execution on every available device against single pairs on the CPU."""

import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from crossband import Calibration, Matcher
from crossband.models.executor import SERIAL
from crossband.models.inference import optimization
from crossband.models.inference.backend import CpuBackend
from crossband.models.matching.config import DEFAULT_CONFIG
from crossband.models.matching.pipeline import Pipeline
from crossband.models.matching.scorers import load_networks
from crossband.simulation.rig import SimulatedRig

SIZE = (400, 300)
RIG = SimulatedRig(1, SIZE, SIZE)
PAIRS = [(RIG.render_visible(30 * index), RIG.render_thermal(30 * index)) for index in range(7)]
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


def assert_same_matches(actual, expected):
    _, first, second = np.intersect1d(actual.keypoint_index, expected.keypoint_index, True, True)
    assert len(first) > 0.9 * max(len(actual), len(expected), 50)
    distances = np.linalg.norm(actual.thermal_xy[first] - expected.thermal_xy[second], axis=1)
    assert np.median(distances) < 0.1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("scorer", "epipole"), [("dense", None), ("dense", (1, 0, 0)), ("cae", None), ("2chnet", None)]
)
def test_batches_give_the_matches_of_single_pairs(device, scorer, epipole):
    calibration = Calibration(np.eye(3), SIZE, SIZE, epipole=epipole)
    reference, batched = (Matcher(calibration, scorer, name) for name in ("cpu", device))
    expected = [reference.match(*pair) for pair in PAIRS]
    batched.batch_size = 4
    for _ in range(1 if device == "cpu" else 4):  # a GPU captures its graph in a later call
        for actual, single in zip(batched.match_batch(PAIRS), expected, strict=True):
            assert_same_matches(actual, single)


@pytest.mark.parametrize("scorer", ["dense", "cae", "2chnet"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_networks_give_the_same_matches(scorer, dtype, monkeypatch):
    """A GPU computes in float16, and an AVX-512 processor partly in bfloat16."""
    expected = Matcher(scorer=scorer, device="cpu").register(*PAIRS[0])
    monkeypatch.setattr(optimization, "supports_int8", lambda: dtype == torch.bfloat16)
    monkeypatch.setattr(optimization, "select_dtype", lambda device: dtype)
    actual = Matcher(scorer=scorer, device="cpu").register(*PAIRS[0])
    assert_same_matches(actual.matches, expected.matches)
    assert np.median(np.abs(actual.thermal_xy - expected.thermal_xy)) < 0.1


class DeviceRecorder(TorchDispatchMode):
    """Collects the operations that take a host tensor other than a scalar."""

    def __init__(self):
        super().__init__()
        self.operation_count, self.host_operations = 0, []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.operation_count += 1
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        if any(each.device.type == "cpu" and each.ndim for each in tensors):
            self.host_operations.append(operation)
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("scorer", ["dense", "cae", "2chnet"])
def test_the_pipeline_neither_reads_values_nor_uploads_any(scorer):
    """A CUDA graph allows neither. A meta tensor has no values, so reading one raises."""
    device = torch.device("meta")
    networks = load_networks(scorer, None, "thermal", None, device)
    inputs = {
        "visible": torch.empty(2, 96, 128, dtype=torch.uint8, device=device),
        "thermal": torch.empty(2, 96, 128, device=device),
        "in_view": torch.empty(2, 48, dtype=torch.bool, device=device),
        "normals": torch.empty(2, 6, 8, 2, device=device),
        "overlay_displacements": torch.empty(2, 6, 8, 2, device=device),
        "ranges": torch.empty(2, 2, 2, device=device),
    }
    pipeline = Pipeline(networks, DEFAULT_CONFIG, (128, 96), with_field=True)
    with DeviceRecorder() as recorder:
        table, field = pipeline(SERIAL, **inputs)
    assert table.shape[:2] == (2, 48) and field.shape == (2, 12, 16, 3)
    assert recorder.operation_count > 100 and not recorder.host_operations


@NEEDS_GPU
def test_concurrent_gpu_calls_get_their_own_results():
    reference, gpu = Matcher(device="cpu"), Matcher(device="cuda")
    expected = [reference.register(*pair) for pair in PAIRS] * 3
    with ThreadPoolExecutor(6) as callers:
        results = list(callers.map(lambda pair: gpu.register(*pair), PAIRS * 3))
    for actual, single in zip(results, expected, strict=True):
        assert_same_matches(actual.matches, single.matches)
        assert np.median(np.abs(actual.thermal_xy - single.thermal_xy)) < 0.1


def test_a_busy_pool_does_not_retain_the_tensors_of_finished_jobs():
    """In `match_batch`, all threads are busy until the last pair; each retained pair is 10 MB."""
    backend = CpuBackend(torch.device("cpu"), 1)

    def run_jobs(_):
        executor, tensor = backend.create_executor(), torch.ones(2, 6)
        assert executor.run_parallel(tensor.sum, tensor.mean) == [12, 1]
        assert executor.submit_job(tensor.sum)() == 12
        reference = weakref.ref(tensor)
        del tensor
        return reference() is None

    assert backend.map_items(run_jobs, range(3)) == [True] * 3


def test_a_batch_does_not_hold_all_images_of_a_generator():
    references, live_counts = [], []

    def generate_pairs():
        for _ in range(100):
            image = np.zeros((40, 40), np.uint8)
            references.append(weakref.ref(image))
            live_counts.append(sum(reference() is not None for reference in references))
            yield image, image

    assert len(Matcher(device="cpu").match_batch(generate_pairs())) == 100
    assert max(live_counts) < 50


def test_a_matcher_lets_its_program_exit_and_keeps_its_seed():
    program = (
        "import torch; from crossband import Matcher; torch.manual_seed(1); a = torch.rand(1);"
        "torch.manual_seed(1); m = Matcher(scorer='cae'); assert a == torch.rand(1)"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True, timeout=120)
