"""Trains a smaller network to reproduce a trained one's features or matches."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossband.errors import CrossbandError
from crossband.models.checkpoint import Checkpoint
from crossband.models.dense import DenseMatchNet
from crossband.models.encoder import STRIDE, EncoderShape
from crossband.models.metadata import Architecture, DenseArchitecture
from crossband.models.patch_codes import CodeNetwork
from crossband.training.config import TrainingConfig
from crossband.training.data.cache import ImagePairCache, read_samples
from crossband.training.data.datasets import Sample
from crossband.training.dense_task import CropBatch, sample_crops
from crossband.training.feature_reduction import reduce_features
from crossband.training.pruning import prune_encoder, prune_head, prune_layers

LOSS_WEIGHTS = {"codes": 1, "descriptors": 1, "phases": 0.2}
PRUNING_MEGAPIXELS = 16
PRUNING_CROPS = {"batch": 48, "crop": 160}


@torch.no_grad()
def initialize_student(
    student: nn.Module, config: TrainingConfig, checkpoint: Checkpoint, samples: list[Sample]
) -> nn.Module:
    """Prune the checkpoint's encoders and refinement head on `samples`, and copy its other layers.

    Returns:
        The teacher: the checkpoint's network, with as many descriptors and phases as the student.
    """
    _validate_sizes(config, checkpoint.metadata.architecture)
    if isinstance(student, DenseMatchNet):
        return _prune_dense_network(student, config, checkpoint, samples)
    return _prune_patch_network(cast(CodeNetwork, student), config, checkpoint, samples)


def _prune_patch_network(
    student: CodeNetwork, config: TrainingConfig, checkpoint: Checkpoint, samples: list[Sample]
) -> CodeNetwork:
    teacher, images = cast(CodeNetwork, checkpoint.network), _sample_pruning_images(config, samples)
    _copy_tensors(student.eval(), teacher)
    prune_layers(
        student.encoders,
        teacher.encoders,
        lambda encoders: [run(x) for run, x in zip(encoders.children(), images, strict=True)],
        tied_units=[],
    )
    return teacher


def _prune_dense_network(
    student: DenseMatchNet, config: TrainingConfig, checkpoint: Checkpoint, samples: list[Sample]
) -> DenseMatchNet:
    shape = cast(DenseArchitecture, config.architecture)
    source = cast(DenseArchitecture, checkpoint.metadata.architecture)
    pruned_fields = source.model_dump(include={*EncoderShape.model_fields, "refinement_width"})
    teacher = shape.model_copy(update=pruned_fields).build().eval()
    pairs = [pair for _, pair, _ in read_samples(samples)]
    network = cast(DenseMatchNet, checkpoint.network)
    teacher.load_state_dict(reduce_features(network, source, shape, pairs))
    _copy_tensors(student, teacher)
    if shape.channel_counts != source.channel_counts:
        prune_encoder(student.encoder, teacher.encoder, *_sample_pruning_images(config, samples))
    prune_head(student.refinement_head, teacher.refinement_head)
    return teacher


def _sample_pruning_images(config: TrainingConfig, samples: list[Sample]) -> tuple[Tensor, Tensor]:
    cache = ImagePairCache(PRUNING_MEGAPIXELS, torch.device("cpu"))
    cache.load_samples(samples, lambda pair: pair, None)
    crops = sample_crops(cache, config.model_copy(update=PRUNING_CROPS))
    return crops.visible, crops.thermal


def _copy_tensors(student: nn.Module, teacher: nn.Module) -> None:
    """Those of equal shape. Pruning overwrites the others."""
    initial = student.state_dict()
    copied = {k: v for k, v in teacher.state_dict().items() if v.shape == initial[k].shape}
    student.load_state_dict(initial | copied)


def _validate_sizes(config: TrainingConfig, source: Architecture) -> None:
    sizes, limits = _get_sizes(config.architecture), _get_sizes(source)
    for name, limit in limits.items():
        is_fixed = name == "code_channels"  # the layers that compare the codes are not pruned
        if sizes[name] > limit or (is_fixed and sizes[name] < limit):
            raise CrossbandError(
                f"to distill these weights, the recipe's architecture needs "
                f"{'exactly' if is_fixed else 'at most'} {limit} for {name}, not {sizes[name]}"
            )
    name = "refinement_width"
    if sizes.get(name) != limits.get(name) and "encoder" not in config.frozen:
        raise CrossbandError(
            f"to distill these weights to a {name} of {sizes[name]}, the "
            "recipe needs `frozen: [encoder]`: otherwise only the encoder is trained"
        )


def _get_sizes(architecture: Architecture) -> dict[str, int]:
    shape = architecture if isinstance(architecture, DenseArchitecture) else architecture.encoder
    if shape is None:
        raise CrossbandError("a network with the papers' layers has no `encoder` to distill")
    other_sizes = {"descriptors", "phases", "refinement_width", "code_channels"}
    return shape.channel_counts | shape.model_dump(include=other_sizes)


def compute_distillation_losses(
    teacher: nn.Module, student: nn.Module, crops: CropBatch, config: TrainingConfig
) -> dict[str, Tensor]:
    """The error of the student's features or, if its encoder is frozen, of its matches.

    Not both, since the matches' noisy gradient makes the encoder less accurate.
    """
    if "encoder" in config.frozen:
        return {"points": _compute_point_loss(teacher, student, crops)}
    with torch.no_grad():
        targets = _extract_features(teacher, crops)
    losses = {}
    for name, features in _extract_features(student, crops).items():
        visible, thermal = map(_compute_unexplained_variance, features, targets[name])
        losses[name] = LOSS_WEIGHTS[name] * (visible + thermal)
    return losses


def _extract_features(network: nn.Module, crops: CropBatch) -> dict[str, list[Tensor]]:
    """The visible and the thermal (B, h, w, C) features of each group of channels."""
    if isinstance(network, CodeNetwork):
        return {"codes": [network.extract_features(image, i) for i, image in enumerate(crops[:2])]}
    assert isinstance(network, DenseMatchNet)
    features, count = network.encoder(*crops[:2]), network.descriptor_count
    return {
        "descriptors": [each[..., :count] for each in features],
        "phases": [each[..., count:] for each in features],
    }


def _compute_point_loss(teacher: nn.Module, student: nn.Module, crops: CropBatch) -> Tensor:
    with torch.no_grad():
        prediction = teacher(crops.visible, crops.thermal)
    # The last column, the penalty for rivals, is not learned.
    expected = prediction.points[..., :4]
    actual = student(crops.visible, crops.thermal, prediction.keypoints.xy).points[..., :4]
    is_same_peak = (actual - expected)[..., :2].norm(dim=-1, keepdim=True) < STRIDE
    # A point far below the threshold is never published, so its outputs matter little.
    weight = is_same_peak * (expected[..., 2:3] + 2).sigmoid()
    distance = F.smooth_l1_loss(actual, expected, reduction="none", beta=0.3)
    return (weight * distance).sum() / weight.sum().clamp(min=1)


def _compute_unexplained_variance(actual: Tensor, expected: Tensor) -> Tensor:
    """As a fraction, over all channels."""
    actual, expected = (each.float().flatten(0, 2) for each in (actual, expected))
    return F.mse_loss(actual, expected) / (expected - expected.mean(0)).square().mean()
