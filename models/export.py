"""The networks as ONNX graphs, traced from the same forward pass."""

import logging
import warnings
from typing import cast

import torch
from torch import Tensor, nn
from torch.export import Dim

from crossband.models.checkpoint import Checkpoint
from crossband.models.dense import DenseMatchNet, compute_raw_score
from crossband.models.metadata import ScoreCalibration
from crossband.models.patches import PatchNetwork
from crossband.models.wide_search import BLOCK


class _DenseGraph(nn.Module):
    def __init__(self, network: DenseMatchNet, calibration: ScoreCalibration) -> None:
        super().__init__()
        self.network, self.calibration = network, calibration

    def forward(
        self, visible: Tensor, thermal: Tensor, visible_xy: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows, columns = (_make_reflected_indices(length) for length in visible.shape)
        images = (gray[rows][:, columns][None, None] for gray in (visible, thermal))
        points = self.network(*images, visible_xy[None]).points[0]
        return visible_xy + points[:, :2], self.calibration.to_probability(
            compute_raw_score(points)
        )


def _make_reflected_indices(length: int) -> Tensor:
    """Pads to whole blocks, which keeps the symbolic shapes simple enough to trace."""
    indices = torch.arange((length + BLOCK - 1) // BLOCK * BLOCK)
    return (length - 1 - (indices - (length - 1)).abs()).abs()


class _PatchGraph(nn.Module):
    def __init__(self, network: nn.Module, calibration: ScoreCalibration) -> None:
        super().__init__()
        self.network, self.calibration = network, calibration

    def forward(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        raw = self.network(patches)
        return raw, self.calibration.to_probability(raw)


def export_onnx(checkpoint: Checkpoint, scorer: str) -> bytes:
    """One file, whose metadata holds the model's id and its thresholds."""
    network, calibration = checkpoint.network, checkpoint.metadata.decisions[scorer]
    graph: nn.Module
    if isinstance(network, DenseMatchNet):
        graph = _DenseGraph(network, calibration)
        examples = [torch.rand(200, 300), torch.rand(200, 300), 100 * torch.rand(5, 2)]
        shapes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2 + [{0: Dim.DYNAMIC}]
        outputs = ["thermal_xy", "score"]
    else:
        graph = _PatchGraph(cast(PatchNetwork, network).select_scorer(scorer), calibration)
        examples = [torch.rand(5, 2, checkpoint.patch_size, checkpoint.patch_size)]
        shapes, outputs = [{0: Dim.DYNAMIC}], ["raw", "score"]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists torchvision's absent ops
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            graph.eval(),
            tuple(examples),
            dynamic_shapes=shapes,
            output_names=outputs,
            verbose=False,
        )
    assert program
    thresholds = calibration.model_dump(include={"threshold", "raw_threshold"})
    properties = {"model_id": checkpoint.id} | thresholds
    program.model.metadata_props.update({name: str(value) for name, value in properties.items()})
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, which hold local paths
    return program.model_proto.SerializeToString()
