"""Initializes a patch network's encoders from the dense network's."""

from typing import cast

import torch
from torch import nn

from crossband.errors import CrossbandError
from crossband.frames import Image
from crossband.models.dense import DenseMatchNet
from crossband.models.patch_codes import CodeNetwork
from crossband.training.descriptor_basis import fit_projections, sample_features

CODE_DEVIATION = 1.2  # of the logits, which keeps the codes' sigmoid near its linear range


@torch.no_grad()
def initialize_encoders(network: CodeNetwork, dense: DenseMatchNet, pairs: list[Image]) -> None:
    """Copy the dense encoder for each modality, reduced on (H, W, 4) `pairs` to a code's size."""
    source, count = dense.encoder, dense.descriptor_count
    visible, thermal = (each[:, :count] for each in sample_features(dense, pairs))
    projections = fit_projections(visible - visible.mean(0), thermal - thermal.mean(0), count)
    for modality, values in enumerate((visible, thermal)):
        stem, trunk, head = cast(nn.Sequential, network.encoders[modality])
        source_head = source.heads[modality].state_dict()
        projection = projections[modality][: len(head.state_dict()["conv.bias"])]
        projection = projection * CODE_DEVIATION / ((values - values.mean(0)) @ projection.T).std()
        weight = torch.tensordot(projection, source_head["conv.weight"][:count], 1)
        bias = projection @ (source_head["conv.bias"][:count] - values.mean(0))
        try:
            stem.load_state_dict(source.stems[modality].state_dict())
            trunk.load_state_dict(source.trunk.state_dict())
            head.load_state_dict({"conv.weight": weight, "conv.bias": bias})
        except RuntimeError:
            raise CrossbandError(
                "the recipe's encoder must have the dense network's filters, thermal_filters and "
                f"widths, and at most {count} code_channels"
            ) from None
