"""`crossband train` and its recipes."""

import csv
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import CROSSBAND, get_error_line, run_crossband, wait_until
from synthetic_video import write_image, write_image_recording

from crossband import CrossbandError, Matcher
from crossband.calib.formats import save_calibration
from crossband.cli.commands.train import DatasetSettings, open_samples
from crossband.models.checkpoint import get_default_weights_path, load_checkpoint
from crossband.simulation.rig import SimulatedRig
from crossband.training import trainer
from crossband.training.config import RECIPES, load_training_config
from crossband.training.evaluation import matching, verification
from crossband.training.job import TrainingJob
from crossband.training.patch_initialization import initialize_encoders

CPU = torch.device("cpu")
RIG = SimulatedRig(visible_size=(320, 240), thermal_size=(320, 240), parallax=0)
SMALL_CONFIG = {"batch": 4, "crop": 96, "pool_megapixels": 2}


def make_trainer(samples, kind, name, **changes):
    config = load_training_config(kind, name, **SMALL_CONFIG | changes)
    torch.manual_seed(0)
    return trainer.Trainer(config.architecture.build(), config, samples, None, CPU)


@pytest.mark.parametrize(
    ("kind", "name"), [(k, name) for k in RECIPES for name in RECIPES[k] if name != "distill"]
)
def test_every_recipe_updates_every_weight(samples, kind, name, tmp_path):
    run = make_trainer(samples, kind, name, steps=2, rounds=1, weight_decay=0)
    before = {key: value.clone() for key, value in run.network.named_parameters() if value.ndim > 1}
    assert list(run.run(tmp_path / "state", "")) == [0.5, 1]
    # Sigma trains on confident matches, and there are none yet.
    before.pop("refinement_head.sigma.weight", None)
    assert not [key for key in before if before[key].equal(run.network.get_parameter(key))]


def test_frozen_modules_keep_their_weights_and_batches_are_reused(samples, tmp_path):
    run = make_trainer(samples, "dense", "best", steps=6, rounds=1, frozen=["encoder"], reuse=3)
    before = {key: value.clone() for key, value in run.network.state_dict().items()}
    list(run.run(tmp_path / "state", ""))
    changed = {
        k.split(".")[0] for k, v in run.network.state_dict().items() if not v.equal(before[k])
    }
    assert {"refinement_head", "flow_head", "wide_search"} <= changed and "encoder" not in changed
    assert len(run._batches) == 2
    with pytest.raises(CrossbandError, match="not for cae"):
        load_training_config("cae", "best", frozen=["encoder"])


def test_dense_loss_decreases(samples, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CURVE_INTERVAL_STEPS", 1)
    run = make_trainer(samples, "dense", "best", steps=80, rounds=1, augment=False)
    list(run.run(tmp_path / "state", ""))
    losses = [point["search"] for point in run.state.curve]
    assert np.mean(losses[-20:]) < 0.8 * np.mean(losses[:5])


def test_fixed_batch_norm_keeps_the_statistics_and_trains_the_weights(samples, tmp_path):
    run = make_trainer(samples, "dense", "best", steps=2, rounds=1, fixed_batch_norm=True)
    before = {key: value.clone() for key, value in run.network.encoder.state_dict().items()}
    list(run.run(tmp_path / "state", ""))
    changed = [k for k, v in run.network.encoder.state_dict().items() if not v.equal(before[k])]
    assert "trunk.up_4.conv.weight" in changed and not [key for key in changed if "running" in key]


@pytest.mark.parametrize("optimizer", ["adamw", "soap"])
def test_interrupted_run_resumes_to_identical_weights(samples, tmp_path, monkeypatch, optimizer):
    monkeypatch.setattr(trainer, "SAVE_INTERVAL_SECONDS", -1)
    uninterrupted, interrupted, resumed, other = (
        make_trainer(samples, "dense", "best", steps=6, rounds=2, optimizer=optimizer)
        for _ in range(4)
    )
    list(uninterrupted.run(tmp_path / "uninterrupted", "run"))
    next(progress for progress in interrupted.run(tmp_path / "state", "run") if progress > 0.6)
    assert len(list(resumed.run(tmp_path / "state", "run"))) == 2
    torch.testing.assert_close(
        resumed.network.state_dict(), uninterrupted.network.state_dict(), atol=0, rtol=0
    )
    with pytest.raises(CrossbandError, match="other data or settings"):
        next(other.run(tmp_path / "state", "another run"))


def test_killed_command_resumes(recording, tmp_path):
    (tmp_path / "small.yaml").write_text(json.dumps(SMALL_CONFIG | {"steps": 40, "rounds": 4}))
    command = ["train", "dense", str(recording), "--from", "shipped", "--recipe", "small.yaml"]
    with subprocess.Popen([*CROSSBAND, *command], cwd=tmp_path) as process:
        wait_until((tmp_path / "dense.safetensors.resume").exists)
        process.kill()
    assert not (tmp_path / "dense.safetensors").exists()
    done = run_crossband(*command, cwd=tmp_path)
    assert done.returncode == 0 and "Resuming" in done.stdout, done.stderr
    assert load_checkpoint(tmp_path / "dense.safetensors").metadata.training["steps"] == 40


def test_kaist_trains_on_its_standard_split(tmp_path):
    for set_index in (0, 5, 6, 11):
        for frame in range(4):
            directory = tmp_path / "kaist" / f"set{set_index:02}" / "V000"
            write_image(directory / "visible" / f"I{frame:05}.jpg", RIG.render_visible(frame))
            write_image(directory / "lwir" / f"I{frame:05}.jpg", RIG.render_thermal(frame))
    with open_samples(DatasetSettings(data=[tmp_path / "kaist"])) as listed:
        job = TrainingJob(load_training_config("dense", "best"), listed, [], [Path("x")] * 3, CPU)
    assert {s.sequence for s in job.samples + job.held_out} == {
        "kaist/set00/V000",
        "kaist/set05/V000",
    }


def test_fine_tuning_on_an_unaligned_rig(tmp_path):
    rig = SimulatedRig(visible_size=(480, 360), thermal_size=(320, 240), thermal_zoom=1.3)
    write_image_recording(tmp_path / "mine", 5, rig)
    save_calibration(rig.get_calibration(), tmp_path / "rig.yaml")
    command = "train", "dense", "mine", "--from", "shipped", "--steps", 2, "--batch", 2
    assert "need a calibration" in get_error_line(*command, cwd=tmp_path)
    done = run_crossband(*command, "--calibration", "rig.yaml", cwd=tmp_path)
    assert done.returncode == 0 and "before" in done.stdout, done.stderr
    weights = tmp_path / "dense.safetensors"
    training = load_checkpoint(weights).metadata.training
    assert (training["steps"], training["pairs"]) == (2, {"mine": 4})
    assert training["held_out"]["dense before"]["precision"] > 0.8
    assert "search" in next(csv.reader((tmp_path / "dense.curves.csv").read_text().splitlines()))
    assert not list(tmp_path.glob("*.resume"))
    assert (
        len(
            Matcher(rig.get_calibration(), weights=weights).match(
                rig.render_visible(9), rig.render_thermal(9)
            )
        )
        > 30
    )


def test_invalid_data_is_rejected_and_existing_output_is_kept(recording, tmp_path):
    (existing := tmp_path / "cae.safetensors").write_text("existing")
    (tmp_path / "empty").mkdir()
    write_image_recording(tmp_path / "few", 2, RIG)
    for name, side in (("tiny", 24), ("blank", 300)):
        for file in (f"{camera}/{n}.png" for camera in ("visible", "thermal") for n in range(6)):
            write_image(tmp_path / name / file, np.zeros((side, side), np.uint8))
    assert "--overwrite" in get_error_line("train", "cae", recording, cwd=tmp_path)
    causes = {"empty": "found no", "few": "needs 4 pairs", "tiny": "too small", "blank": "blank"}
    for directory, cause in causes.items():
        assert cause in get_error_line("train", "cae", directory, "--overwrite", cwd=tmp_path)
    assert existing.read_text() == "existing"


def test_recipe_files_are_strict(tmp_path):
    (file := tmp_path / "recipe.yaml").write_text("learning_rate: 1e-05\n")
    assert load_training_config("cae", str(file)).learning_rate == 1e-5
    file.write_text("learning_rat: 1\n")
    with pytest.raises(CrossbandError, match="is it 'learning_rate'"):
        load_training_config("cae", str(file))


def test_existing_curves_file_needs_overwrite(recording, tmp_path):
    (curves := tmp_path / "cae.curves.csv").write_text("existing")
    assert "cae.curves.csv exists" in get_error_line("train", "cae", recording, cwd=tmp_path)
    assert curves.read_text() == "existing"


def make_job(samples, directory, **overrides):
    config = load_training_config("dense", "best", **SMALL_CONFIG | overrides)
    paths = [directory / name for name in ("weights", "curves", "state")]
    return TrainingJob(config, samples, [], paths, CPU)


def shift_thermal(sample, offset):
    pair = sample.load()
    pair[..., 3] = np.roll(pair[..., 3], offset, axis=1)
    return replace(sample, load=lambda: pair)


@pytest.mark.parametrize("offset", [22, 90])
def test_unaligned_pairs_are_rejected_before_training(samples, tmp_path, offset):
    with pytest.raises(CrossbandError, match="--calibration"):
        make_job([shift_thermal(sample, offset) for sample in samples], tmp_path)


def test_weights_that_match_nothing_are_not_written(samples, tmp_path, monkeypatch):
    monkeypatch.setattr(matching, "MIN_CASE_COUNT", 3)
    unaligned = [shift_thermal(sample, 150) for sample in samples]
    with pytest.raises(CrossbandError, match="was not written"):
        make_job(unaligned, tmp_path, steps=1, realign=False).run(lambda progress: None, False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("changed_index", [0, 5])
def test_run_does_not_resume_with_other_pixels(samples, tmp_path, changed_index):
    def interrupt(progress):
        if progress > 0.5:
            raise KeyboardInterrupt

    settings = {"steps": 2, "rounds": 2, "realign": False}
    with pytest.raises(KeyboardInterrupt):
        make_job(samples, tmp_path, **settings).run(interrupt, False)
    changed = [shift_thermal(s, 2 * (index == changed_index)) for index, s in enumerate(samples)]
    with pytest.raises(CrossbandError, match="other data or settings"):
        make_job(changed, tmp_path, **settings).run(interrupt, False)


@pytest.mark.parametrize("kind", ["cae", "2chnet"])
def test_initialized_encoders_rank_patches_before_any_training(samples, kind):
    network = load_training_config(kind, "best").architecture.build()
    pairs = [sample.load() for sample in samples[:2]]
    initialize_encoders(network, load_checkpoint(get_default_weights_path("dense")).network, pairs)
    patches = torch.cat(next(verification.generate_patch_pairs(pairs, network.patch_size, 40)))
    positives, negatives = network.train()(patches).chunk(2)  # 2ChNet's BatchNorm is untrained
    assert (positives > negatives).float().mean() > 0.85
