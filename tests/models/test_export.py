import numpy as np
import onnxruntime
import pytest
import torch
from processes import get_error_line, run_crossband
from working_images import GRAYS, IMAGES, XY, crop_patch_pairs

from crossband.models.checkpoint import WEIGHTS_DIRECTORY, get_default_weights_path, load_checkpoint
from crossband.models.dense import compute_raw_score


def export_network(scorer, directory):
    result = run_crossband("export", scorer, cwd=directory)
    assert result.returncode == 0, result.stderr
    path, checkpoint = (
        directory / f"{scorer}.onnx",
        load_checkpoint(get_default_weights_path(scorer)),
    )
    assert str(WEIGHTS_DIRECTORY.parent).encode() not in path.read_bytes()
    checkpoint.network.requires_grad_(False)
    return onnxruntime.InferenceSession(path), checkpoint


def test_exported_dense_network_agrees_with_torch_at_other_sizes(tmp_path):
    session, checkpoint = export_network("dense", tmp_path)
    visible, thermal = (gray.astype(np.float32) for gray in GRAYS)
    inputs = {"visible": visible, "thermal": thermal, "visible_xy": XY[0].numpy()}
    thermal_xy, score = session.run(None, inputs)
    points, calibration = (
        checkpoint.network(*IMAGES, XY).points[0],
        checkpoint.metadata.decisions["dense"],
    )
    np.testing.assert_allclose(thermal_xy, XY[0] + points[:, :2], atol=0.01)
    np.testing.assert_allclose(
        score, calibration.to_probability(compute_raw_score(points)), atol=1e-3
    )
    assert float(session.get_modelmeta().custom_metadata_map["threshold"]) == calibration.threshold
    smallest = {"visible": visible[:32, :33], "thermal": thermal[:32, :33]}
    assert np.isfinite(session.run(None, smallest | {"visible_xy": np.float32([[9, 9]])})[0]).all()
    assert "--overwrite" in get_error_line("export", "dense", cwd=tmp_path)


@pytest.mark.parametrize("scorer", ["cae", "2chnet"])
def test_exported_scorers_agree_with_torch(scorer, tmp_path):
    session, checkpoint = export_network(scorer, tmp_path)
    for patches in torch.split(crop_patch_pairs(checkpoint.patch_size), [1, 39]):
        raw, _ = session.run(None, {"patches": patches.numpy()})
        np.testing.assert_allclose(raw, checkpoint.network(patches), atol=1e-3)
