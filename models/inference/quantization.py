"""Convolution units in 8 bits: oneDNN on x86, and ONNX Runtime on Arm."""

import platform

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossband.models.layers import MAX_ACTIVATION, ConvUnit, to_channels_last

ACTIVATION_SCALE = MAX_ACTIVATION / 255
# Without VNNI, x86 adds two products in 16 bits, which 7-bit weights cannot overflow.
MAX_WEIGHT = 63
_DOMAIN = "com.microsoft"  # of the QLinearConv that takes channels last


def supports_int8() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_arm() or (is_x86 and torch.backends.mkldnn.is_available())


def is_arm() -> bool:
    return platform.machine() == "aarch64"


def quantize_unit(unit: ConvUnit, dtype: torch.dtype) -> nn.Module:
    """The unit in 8 bits. It takes uint8 or floats, and returns uint8, or `dtype` if linear."""
    if is_arm():
        return _OnnxRuntimeUnit(unit) if unit.norm else _DequantizingUnit(unit)
    has_two_channels = unit.conv.in_channels == 2 and unit.conv.padding == (0, 0)
    return (_TwoChannelUnit if has_two_channels else _OneDnnUnit)(unit, dtype)


class _OneDnnUnit(nn.Module):
    def __init__(self, unit: ConvUnit, dtype: torch.dtype) -> None:
        super().__init__()
        conv = unit.fuse_batch_norm()
        self.bias = conv.bias
        # Scale, zero point and dtype. Saturation to uint8 is the clipped ReLU.
        self.output = (1.0, 0, dtype) if unit.norm is None else (ACTIVATION_SCALE, 0, None)
        weight, self.scales = _quantize_weights(conv.weight)
        self.zero_points = torch.zeros(conv.out_channels, dtype=torch.long)
        weight, stride = self._arrange_weights(weight, conv.stride[0])
        self.geometry = stride, list(conv.padding), [1, 1], 1  # the last two: dilation, groups
        self.packed = torch.ops.onednn.qconv_prepack(
            weight, self.scales, ACTIVATION_SCALE, 0, *self.geometry, None
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            x = self._pack_input(_quantize_activations(x))
        weights = self.packed, self.scales, self.zero_points, self.bias
        operands = to_channels_last(x), ACTIVATION_SCALE, 0, *weights
        return torch.ops.onednn.qconv2d_pointwise(
            *operands, *self.geometry, *self.output, "none", [], ""
        )

    def _arrange_weights(self, weight: Tensor, stride: int) -> tuple[Tensor, list[int]]:
        if stride == 2 and torch.backends.cpu.get_cpu_capability() == "AVX512":
            # On even sizes a zero-padded 4x4 kernel is equal, and there it is twice as fast.
            weight = F.pad(weight, [0, 1, 0, 1])
        return weight, [stride, stride]

    def _pack_input(self, levels: Tensor) -> Tensor:
        return levels.byte()


class _TwoChannelUnit(_OneDnnUnit):
    """Two input channels vectorize badly, so the columns of each stride become channels too."""

    def _arrange_weights(self, weight: Tensor, stride: int) -> tuple[Tensor, list[int]]:
        self.stride = stride
        weight = F.pad(weight, [0, -weight.shape[3] % stride]).unflatten(3, (-1, stride))
        return weight.permute(0, 4, 1, 2, 3).flatten(1, 2), [stride, 1]

    def _pack_input(self, levels: Tensor) -> Tensor:
        pairs = torch.add(levels[:, 0], levels[:, 1], alpha=256)  # little-endian
        pairs = F.pad(pairs, [0, -pairs.shape[2] % self.stride])
        return pairs.view(torch.uint8).unflatten(2, (-1, 2 * self.stride)).permute(0, 3, 1, 2)


class _OnnxRuntimeUnit(nn.Module):
    """One QLinearConv node. On Arm, oneDNN has only its reference code for this operation."""

    def __init__(self, unit: ConvUnit) -> None:
        import onnxruntime
        from onnx import TensorProto, helper, numpy_helper

        super().__init__()
        conv = unit.fuse_batch_norm()
        assert conv.bias is not None
        weight, scales = _quantize_weights(conv.weight)
        constants = {
            "scale": torch.tensor(ACTIVATION_SCALE),
            "zero": torch.tensor(0, dtype=torch.uint8),
            "weight": weight,
            "weight_scale": scales,
            "weight_zero": torch.zeros_like(scales, dtype=torch.int8),
            "bias": (conv.bias / scales / ACTIVATION_SCALE).clamp(-1e9, 1e9).round().int(),
        }
        inputs = ["x", *list(constants)[:5], "scale", "zero", "bias"]
        attributes: dict = {"strides": conv.stride, "pads": conv.padding * 2, "channels_last": 1}
        node = helper.make_node("QLinearConv", inputs, ["y"], domain=_DOMAIN, **attributes)
        x, y = (helper.make_tensor_value_info(name, TensorProto.UINT8, [None] * 4) for name in "xy")
        tensors = [numpy_helper.from_array(v.numpy(), name) for name, v in constants.items()]
        model = helper.make_model(
            helper.make_graph([node], "unit", [x], [y], tensors),
            ir_version=8,
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_DOMAIN, 1)],
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
        self.session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def forward(self, x: Tensor) -> Tensor:
        x = _quantize_activations(x).byte() if x.is_floating_point() else x
        [y] = self.session.run(None, {"x": x.permute(0, 2, 3, 1).contiguous().numpy()})
        return torch.from_numpy(y).permute(0, 3, 1, 2)


class _DequantizingUnit(nn.Module):
    """A linear unit in float32, since QLinearConv gives only 8 bits."""

    def __init__(self, unit: ConvUnit) -> None:
        super().__init__()
        self.conv = unit.conv

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x if x.is_floating_point() else x * ACTIVATION_SCALE)


def _quantize_activations(x: Tensor) -> Tensor:
    """Overwrites `x`. To int16, since that conversion is vectorized and the one to uint8 is not."""
    return torch.add(torch.tensor(0.5), x, alpha=1 / ACTIVATION_SCALE, out=x).short()


def _quantize_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 weights and each filter's scale. A filter keeps its sum, as its inputs are positive."""
    scales = weight.abs().amax((1, 2, 3)).clamp(min=1e-12) / MAX_WEIGHT
    exact = weight.flatten(1) / scales[:, None]
    floor, fraction = exact.floor(), exact % 1
    rank = fraction.argsort(dim=1, descending=True).argsort(dim=1)
    rounded = floor + (rank < fraction.sum(1, keepdim=True).round())
    return rounded.to(torch.int8).view(weight.shape), scales
