"""Rewrites trained networks into faster equivalents for inference."""

from collections.abc import Callable
from copy import deepcopy
from functools import lru_cache
from typing import TypeVar

import torch
from torch import Tensor, nn

from crossband.models.cae import Cae
from crossband.models.inference.fast_cae import FoldedAutoencoder
from crossband.models.inference.quantization import quantize_unit, supports_int8
from crossband.models.layers import MAX_ACTIVATION, ConstantsModule, ConvUnit, to_channels_last
from crossband.models.refinement import RefinementHead

Network = TypeVar("Network", bound=nn.Module)

MAX_CACHED_SHAPES = 4


def supports_bfloat16(device: torch.device) -> bool:
    """Whether the device computes in bfloat16 natively; emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    is_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_avx512 and torch.cpu._is_avx512_bf16_supported()


def select_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if supports_bfloat16(device) else torch.float32


def optimize_network(network: Network, device: torch.device) -> Network:
    """A copy for `device`, in the fastest form that it supports."""
    network = deepcopy(network).eval().requires_grad_(False).to(device)
    dtype = select_dtype(device)
    if isinstance(network, Cae):
        _replace_modules(network, nn.Sequential, lambda layers: FoldedAutoencoder(layers, dtype))
    convert_unit = quantize_unit if device.type == "cpu" and supports_int8() else FusedUnit
    _replace_modules(network, ConvUnit, lambda unit: convert_unit(unit, dtype))
    _replace_modules(network, nn.MaxPool2d, lambda _: MaxPool())
    _replace_modules(network, RefinementHead, lambda head: head.to(dtype))
    if device.type == "cpu":  # a CUDA graph would refer to the cache's evicted tensors
        for module in network.modules():
            if isinstance(module, ConstantsModule):
                module.compute_constants = lru_cache(MAX_CACHED_SHAPES)(module.compute_constants)
    return network


def _replace_modules(
    parent: nn.Module, kind: type[Network], convert: Callable[[Network], nn.Module]
) -> None:
    for name, child in parent.named_children():
        if isinstance(child, kind):
            parent.register_module(name, convert(child))
        else:
            _replace_modules(child, kind, convert)


class FusedUnit(nn.Module):
    """A ConvUnit with its BatchNorm fused into the convolution."""

    def __init__(self, unit: ConvUnit, dtype: torch.dtype) -> None:
        super().__init__()
        self.conv, self.linear = unit.fuse_batch_norm().to(dtype), unit.norm is None
        self.conv.weight.data = to_channels_last(self.conv.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(to_channels_last(x.to(self.conv.weight.dtype)))
        return x if self.linear else x.clamp_(0, MAX_ACTIVATION)


class MaxPool(nn.Module):
    """2x2 max-pooling that accepts uint8 and computes no indices."""

    def forward(self, x: Tensor) -> Tensor:
        x = torch.maximum(x[:, :, 0::2], x[:, :, 1::2])
        return torch.maximum(x[..., 0::2], x[..., 1::2])
