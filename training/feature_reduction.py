"""Removes descriptors and phases from a trained dense network."""

import torch
from torch import Tensor

from crossband.frames import Image
from crossband.models.dense import DenseMatchNet
from crossband.models.encoder import THERMAL
from crossband.models.metadata import DenseArchitecture
from crossband.models.refinement import COST_FEATURES, PATCH
from crossband.training.descriptor_basis import fit_projections, sample_features

REFINEMENT_WEIGHT = "refinement_head.first.weight"


def reduce_features(
    network: DenseMatchNet, source: DenseArchitecture, shape: DenseArchitecture, pairs: list[Image]
) -> dict[str, Tensor]:
    """The network's tensors for the descriptors and phases of `shape`, fitted on `pairs`."""
    count, tensors = source.descriptors, network.state_dict()
    visible, thermal = sample_features(network, pairs)

    # The columns of the refinement head's first layer that read the phases' products.
    first, weight = COST_FEATURES, tensors[REFINEMENT_WEIGHT]
    last = first + source.phases * PATCH**2
    products = weight[:, first:last].unflatten(1, (-1, source.phases))
    importance = products.norm(dim=(0, 1)) * (visible * thermal)[:, count:].std(0)
    phases = importance.topk(shape.phases).indices
    kept = [weight[:, :first], products[..., phases].flatten(1), weight[:, last:]]
    tensors[REFINEMENT_WEIGHT] = torch.cat(kept, dim=1)

    # A projection changes what the wide search reads, so it is used only to remove channels.
    mean, projections = torch.zeros(thermal.shape[1]), (torch.eye(count), torch.eye(count))
    if shape.descriptors < count:
        # The thermal mean adds the same cost at every displacement, so it takes no channel.
        mean[:count] = thermal[:, :count].mean(0)
        centered = (thermal - mean)[:, :count]
        projections = fit_projections(visible[:, :count], centered, shape.descriptors)
    for modality, projection in enumerate(projections):
        matrix = torch.block_diag(projection, torch.eye(source.phases)[phases])
        name = f"encoder.heads.{modality}.conv."
        tensors[name + "bias"] = matrix @ (tensors[name + "bias"] - (modality == THERMAL) * mean)
        tensors[name + "weight"] = torch.tensordot(matrix, tensors[name + "weight"], 1)
    return tensors
