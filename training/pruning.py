"""Initializes narrow layers from the most informative channels of wide, trained ones."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossband.models.encoder import ContrastStem, Encoder
from crossband.models.layers import ConvUnit
from crossband.models.refinement import RefinementHead

RIDGE = 1e-4  # relative to the mean variance


def prune_encoder(student: Encoder, teacher: Encoder, visible: Tensor, thermal: Tensor) -> None:
    """`prune_layers` for the dense network's encoder, on (B, 1, H, W) images."""
    # The trunk reads both stems' outputs, so they must keep the same channels.
    stem_units = [stem.get_submodule("1") for stem in teacher.stems]
    run_encoder = partial(_run_shared_trunk, visible, thermal)
    prune_layers(student, teacher, run_encoder, stem_units)


@torch.no_grad()
def prune_layers(
    student: nn.Module,
    teacher: nn.Module,
    run_layers: Callable[[nn.Module], object],
    tied_units: list[nn.Module],
) -> None:
    """Fit each layer of `student` in turn to channels of the teacher's.

    `run_layers` applies either network to the same images, and each of its layers once.
    The teacher's `tied_units` all keep the same channels.
    """
    outputs: dict[nn.Module, Tensor] = {}

    def record_output(module: nn.Module, _: object, output: Tensor) -> None:
        outputs[module] = output

    with ExitStack() as hooks:
        for module in teacher.modules():
            hooks.enter_context(module.register_forward_hook(record_output))
        run_layers(teacher)
    outputs |= {unit: torch.cat([outputs[each] for each in tied_units]) for unit in tied_units}
    with ExitStack() as hooks:
        for module, source in zip(student.modules(), teacher.modules(), strict=True):
            if isinstance(module, ContrastStem):
                channels = _select_channels(outputs[source], len(module.filters))
                module.filters.copy_(source.get_parameter("filters")[channels])
            elif isinstance(module, ConvUnit) and isinstance(source, ConvUnit):
                channels = _select_channels(outputs[source], module.conv.out_channels)
                fit = partial(_fit_unit, source, channels, outputs[source.conv][:, channels])
                hooks.enter_context(module.register_forward_pre_hook(fit))
        run_layers(student)


def prune_head(student: RefinementHead, teacher: RefinementHead) -> None:
    """Keep the teacher's gated units that have the largest weights, each with its gate."""
    importance = teacher.last.weight.norm(dim=0) * teacher.second.weight.norm(dim=1).chunk(2)[0]
    units = importance.topk(student.last.in_features).indices
    hidden = torch.cat([units, units + len(importance)])
    tensors = teacher.state_dict()
    for name in ("first.weight", "first.bias", "second.weight", "second.bias", "uniqueness.weight"):
        tensors[name] = tensors[name][hidden]
    for name, columns in (("second", hidden), ("last", units), ("sigma", units)):
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"][:, columns]
    student.load_state_dict(tensors)


def _run_shared_trunk(visible: Tensor, thermal: Tensor, encoder: nn.Module) -> None:
    """As in training, each layer runs once; but the BatchNorm statistics stay fixed."""
    for child in encoder.train().children():
        child.eval()
    encoder(visible, thermal)
    encoder.eval()


def _select_channels(activations: Tensor, count: int) -> list[int]:
    """Repeatedly drop the channel of (B, C, h, w) `activations` that the others predict best."""
    covariance = _compute_covariance(activations.transpose(0, 1).flatten(1))
    channels = list(range(len(covariance)))
    while len(channels) > count:
        channels.pop(int(covariance[channels][:, channels].inverse().diagonal().argmax()))
    return channels


def _fit_unit(
    source: ConvUnit, channels: list[int], targets: Tensor, unit: ConvUnit, inputs: tuple[Tensor]
) -> None:
    """Ridge regression of `unit`'s convolution to `targets`, the `channels` of `source`'s."""
    conv = unit.conv
    patches = F.unfold(inputs[0], conv.kernel_size, 1, conv.kernel_size[0] // 2, conv.stride)
    x, y = (each.transpose(0, 1).flatten(1) for each in (patches, targets))
    cross_covariance = x @ (y - y.mean(1, keepdim=True)).T / x.shape[1]
    weight = torch.linalg.solve(_compute_covariance(x), cross_covariance).T
    bias = y.mean(1) - weight @ x.mean(1)
    tensors = {name: t[channels] if t.ndim else t for name, t in source.state_dict().items()}
    tensors["conv.weight"] = weight.reshape(conv.weight.shape)
    if unit.norm is None:
        tensors["conv.bias"] = bias
    else:
        tensors["norm.running_mean"] -= bias
    unit.load_state_dict(tensors)


def _compute_covariance(values: Tensor) -> Tensor:
    """Of the rows of (C, N) `values`, with the ridge."""
    covariance = values.cov().view(len(values), -1)
    return covariance + RIDGE * covariance.diagonal().mean() * torch.eye(len(values))
