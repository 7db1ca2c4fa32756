"""Distillation of the dense and the patch networks."""

import numpy as np
import pytest
import torch

from crossband import CrossbandError, Matcher
from crossband.images import to_grayscale
from crossband.models.checkpoint import get_default_weights_path, load_checkpoint
from crossband.models.encoder import Encoder
from crossband.simulation.rig import SimulatedRig
from crossband.training.config import load_training_config
from crossband.training.descriptor_basis import fit_projections
from crossband.training.evaluation import matching
from crossband.training.job import TrainingJob
from crossband.training.pruning import prune_encoder

TEACHER = load_checkpoint(get_default_weights_path("dense"))
SMALL_SHAPE = {
    "filters": 12,
    "thermal_filters": 12,
    "widths": (24, 24, 16),
    "output_width": 40,
    "descriptors": 24,
    "phases": 8,
}


def run_distillation(samples, directory, steps, frozen=(), teacher=TEACHER, **shape):
    source = teacher.metadata.architecture
    if source.kind != "dense":
        shape = {"encoder": source.encoder.model_copy(update=shape)}
    overrides = {"architecture": source.model_copy(update=shape), "steps": steps, "crop": 96}
    overrides |= {"frozen": frozen, "pool_megapixels": 2}
    config = load_training_config(source.kind, "distill", source, **overrides)
    paths = [directory / name for name in ("weights", "curves", "state")]
    TrainingJob(config, samples, [], paths, torch.device("cpu"), teacher).run(print, False)
    return load_checkpoint(paths[0])


def test_projections_preserve_the_dot_products_of_low_rank_values():
    torch.manual_seed(0)
    visible, thermal = (torch.randn(200, rank) @ torch.randn(rank, 12) for rank in (5, 9))
    first, second = fit_projections(visible, thermal, 5)
    products = (visible @ first.T) @ (thermal @ second.T).T
    torch.testing.assert_close(products, visible @ thermal.T, atol=1e-2, rtol=0)


@torch.no_grad()
def test_pruning_recovers_an_encoder_from_a_wider_one_with_unused_channels():
    torch.manual_seed(0)
    shape, rig = TEACHER.metadata.architecture, SimulatedRig(seed=1)
    encoder, output_count = TEACHER.network.encoder, shape.descriptors + shape.phases
    wide_shape = shape.model_copy(update={"widths": (*shape.widths[:2], shape.widths[2] + 8)})
    wide, student = Encoder(wide_shape, output_count), Encoder(shape, output_count)
    for name, tensor in encoder.state_dict().items():
        last_channels = tuple(slice(-size, None) for size in tensor.shape)
        wide.state_dict()[name].zero_()[last_channels] = tensor
    images = [
        torch.from_numpy(np.stack([to_grayscale(render(time)) for time in (0, 3)]))[:, None].float()
        for render in (rig.render_visible, rig.render_thermal)
    ]
    prune_encoder(student, wide, *images)
    for actual, expected in zip(student(*images), encoder(*images), strict=True):
        assert (actual - expected).std() < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("shape", "frozen"), [(SMALL_SHAPE, ()), ({"refinement_width": 24}, ("encoder",))]
)
def test_a_smaller_student_matches(samples, tmp_path, monkeypatch, shape, frozen):
    monkeypatch.setattr(matching, "MIN_CASE_COUNT", 3)
    student = run_distillation(samples, tmp_path, 150, frozen, **shape)
    assert student.metadata.architecture.model_dump(include=set(shape)) == shape
    curve = np.loadtxt(tmp_path / "curves", delimiter=",", skiprows=1)
    assert curve[-1, 2:].sum() < curve[0, 2:].sum()
    assert student.metadata.training["from"]["id"] == TEACHER.id
    rig = SimulatedRig(seed=5, parallax=0)
    thermal = np.roll(rig.render_thermal(0), 9, axis=1)
    matches = Matcher(weights=student).match(rig.render_visible(0), thermal)
    errors = np.linalg.norm(matches.thermal_xy - matches.visible_xy - (9, 0), axis=1)
    assert len(matches) > 200 and np.mean(errors < 3) > 0.95


@pytest.mark.parametrize("kind", ["cae", "2chnet"])
def test_a_smaller_patch_network_scores_as_its_teacher(samples, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(matching, "MIN_CASE_COUNT", 3)
    teacher = load_checkpoint(get_default_weights_path(kind))
    student = run_distillation(samples, tmp_path, 60, teacher=teacher, widths=(24, 24, 16))
    assert student.metadata.architecture.encoder.widths == (24, 24, 16)
    rig = SimulatedRig(seed=5, parallax=0)
    visible, thermal = (
        to_grayscale(image)[32:].reshape(7, 64, 10, 64).swapaxes(1, 2).reshape(-1, 64, 64)
        for image in (rig.render_visible(0), rig.render_thermal(0))
    )
    patches = np.concatenate([visible] * 2), np.concatenate([thermal, thermal[::-1]])
    actual, expected = (
        Matcher(scorer=kind, weights=each).score_patches(*patches) for each in (student, teacher)
    )
    assert np.corrcoef(actual, expected)[0, 1] > 0.95


@pytest.mark.parametrize(
    ("encoder", "has_teacher", "cause"),
    [
        ({"code_channels": 8}, True, "exactly 16 for code_channels"),
        (None, True, "no `encoder`"),
        ({}, False, "--from"),
    ],
)
def test_a_patch_student_needs_a_compatible_teacher(samples, tmp_path, encoder, has_teacher, cause):
    teacher = load_checkpoint(get_default_weights_path("cae"))
    shape = (
        encoder if encoder is None else teacher.metadata.architecture.encoder.model_dump() | encoder
    )
    config = load_training_config("cae", "distill", architecture={"kind": "cae", "encoder": shape})
    paths, initial = [tmp_path / name for name in "abc"], teacher if has_teacher else None
    with pytest.raises(CrossbandError, match=cause):
        TrainingJob(config, samples, [], paths, torch.device("cpu"), initial).run(print, False)


@pytest.mark.parametrize(
    "shape",
    [
        {"filters": 64},
        {"widths": (16, 64, 32)},
        {"output_width": 64},
        {"descriptors": 64},
        {"phases": 64},
        {"refinement_width": 256},
        {"refinement_width": 32},
    ],
)
def test_a_student_that_the_teacher_cannot_initialize_is_rejected(samples, tmp_path, shape):
    with pytest.raises(CrossbandError, match="to distill these weights"):
        run_distillation(samples, tmp_path, 1, **shape)
