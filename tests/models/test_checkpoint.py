import json
from pathlib import Path

import pytest
import torch
from match_assertions import assert_matches_accurate
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from crossband import CrossbandError, Matcher
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.models.checkpoint import (
    WEIGHTS_DIRECTORY,
    get_default_weights_path,
    load_checkpoint,
    save_checkpoint,
)
from crossband.simulation.rig import SimulatedRig

VERSION_1 = Path(__file__).parents[1] / "golden/dense.v1.safetensors"


def test_shipped_weights_are_trained_and_small():
    paths = sorted(WEIGHTS_DIRECTORY.glob("*.safetensors"))
    assert {"dense", "cae", "2chnet"} <= {path.stem for path in paths}
    assert sum(path.stat().st_size for path in paths) < 10_000_000
    assert all(load_checkpoint(path).metadata.training["steps"] >= 300 for path in paths)


def test_version_1_keeps_its_id_and_tensors_and_still_matches(tmp_path):
    checkpoint, rig = load_checkpoint(VERSION_1), SimulatedRig()
    assert checkpoint.id == "dense-0cff3ba40897"
    save_checkpoint(resaved := tmp_path / "2.safetensors", checkpoint.metadata, checkpoint.network)
    assert load_checkpoint(resaved).metadata.version == 2
    tensors = load_file(resaved)
    for name, old in load_file(VERSION_1).items():
        name = name.replace("judge.", "refinement_head.").replace("consensus.", "aggregation.")
        assert torch.equal(tensors[name], old)
    registration = Matcher(weights=VERSION_1).register(rig.render_visible(0), rig.render_thermal(0))
    matches = registration.matches
    assert_matches_accurate(matches, rig.compute_true_thermal_xy(matches.visible_xy, 0), 700, 0.88)
    x, y = matches.visible_xy.astype(int).T
    assert_matches_accurate(matches, registration.thermal_xy[y, x], 700)


def test_version_1_keeps_its_matches_on_real_scenes(real_data, matcher):
    old, pairs = Matcher(weights=VERSION_1), open_recording(real_data / "train/m3svd")
    images = [(pairs[index].visible.image, pairs[index].thermal.image) for index in (0, 5, 10, 15)]
    old_count, count = (sum(map(len, each.match_batch(images))) for each in (old, matcher))
    assert old_count > 0.7 * count


CORRUPTIONS = {
    "lacks the tensor": lambda tensors, metadata: tensors.pop("refinement_head.sigma.bias"),
    "'extra' does not fit": lambda tensors, metadata: tensors.update(extra=torch.zeros(1)),
    "does not fit": lambda tensors, metadata: metadata["architecture"].update(descriptors=8),
    "not finite": lambda tensors, metadata: tensors["refinement_head.last.bias"].fill_(torch.nan),
    "version 3": lambda tensors, metadata: metadata.update(version=3),
    "unknown key 'treshold'": lambda tensors, metadata: metadata.update(treshold=1),
    "no threshold for dense": lambda tensors, metadata: metadata["decisions"].clear(),
}


@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_checkpoints_load_strictly(cause, tmp_path):
    with safe_open(get_default_weights_path("dense"), "pt") as file:
        metadata = json.loads(file.metadata()["crossband"])
    tensors = load_file(get_default_weights_path("dense"))
    CORRUPTIONS[cause](tensors, metadata)
    save_file(tensors, path := tmp_path / "bad.safetensors", {"crossband": json.dumps(metadata)})
    with pytest.raises(CrossbandError, match=cause):
        load_checkpoint(path)


def test_other_files_are_not_checkpoints(tmp_path):
    (truncated := tmp_path / "truncated").write_bytes(VERSION_1.read_bytes()[:-100])
    save_file({"weight": torch.zeros(1)}, foreign := tmp_path / "foreign")
    for path, cause in [
        (truncated, "not a readable safetensors"),
        (foreign, "not a crossband checkpoint"),
        (tmp_path / "absent", "No such file"),
        (get_default_weights_path("cae"), "cae weights, not dense"),
    ]:
        with pytest.raises(CrossbandError, match=cause):
            load_checkpoint(path, "dense")
