"""The fast forms of the networks against float32."""

import json
import os

import pytest
import torch
from processes import run_crossband
from working_images import IMAGES, XY, crop_patch_pairs

from crossband.models.checkpoint import WEIGHTS_DIRECTORY, get_default_weights_path, load_checkpoint
from crossband.models.inference import optimization, quantization

CPU = torch.device("cpu")
PATCH_WEIGHTS = sorted(p for p in WEIGHTS_DIRECTORY.glob("*.safetensors") if p.stem != "dense")


@pytest.fixture(params=["native", "no int8", "no bfloat16", "neither", "Arm"])
def each_processor(request, monkeypatch):
    if request.param in ("no int8", "neither"):
        monkeypatch.setattr(optimization, "supports_int8", lambda: False)
    if request.param in ("no bfloat16", "neither"):
        monkeypatch.setattr(optimization, "supports_bfloat16", lambda device: False)
    if request.param == "Arm":
        pytest.importorskip("onnxruntime")
        monkeypatch.setattr(quantization, "is_arm", lambda: True)
    with torch.no_grad():
        yield


@pytest.mark.usefixtures("each_processor")
def test_optimized_dense_network_agrees_with_float32():
    network = load_checkpoint(get_default_weights_path("dense")).network
    expected = network(*IMAGES, XY).points[0]
    actual = optimization.optimize_network(network, CPU)(*IMAGES, XY).points[0]
    difference = (actual - expected)[expected[:, 2] > 0]
    assert len(difference) > 50
    assert difference[:, :2].norm(dim=1).quantile(0.9) < 0.25
    assert difference[:, 2].abs().median() < 0.2


@pytest.mark.usefixtures("each_processor")
@pytest.mark.parametrize("path", PATCH_WEIGHTS, ids=lambda path: path.stem)
def test_optimized_scorers_agree_with_float32(path):
    checkpoint = load_checkpoint(path)
    patches = crop_patch_pairs(checkpoint.patch_size)
    patches[::2, 1] = patches[::2, 1].flip(0)
    expected = checkpoint.network(patches)
    actual = optimization.optimize_network(checkpoint.network, CPU)(patches)
    assert (actual - expected).abs().max() < 0.25 * expected.std()


def test_bench_finds_as_many_matches_without_vector_extensions():
    def run_bench(**environment):
        result = run_crossband("bench", "--pairs", 3, "--json", env=os.environ | environment)
        return json.loads(result.stdout)

    native = run_bench()
    for capability in ("avx2", "default"):
        limited = run_bench(ATEN_CPU_CAPABILITY=capability, ONEDNN_MAX_CPU_ISA="AVX2")
        expected = pytest.approx(native["Whole"][0]["matches"], rel=0.03)
        assert limited["Whole"][0]["matches"] == expected
    stages = {"condition", "describe", "search", "keypoints", "locate", "score", "check", "match"}
    assert {row["stage"] for row in native["Time by stage"]} == stages
