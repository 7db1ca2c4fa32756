"""Weights and their metadata in one safetensors file."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from crossband.documents import parse_config, prefix_errors, write_atomic
from crossband.errors import CrossbandError
from crossband.models.metadata import FORMAT_VERSION, CheckpointMetadata

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
MAX_CHECKPOINT_BYTES = 200_000_000
# The dense network's modules that version 1 names differently, and the tensors that it lacks.
VERSION_1_MODULES = {"consensus": "aggregation", "judge": "refinement_head"}
VERSION_2_PREFIXES = (
    "wide_search.",
    "flow_head.",
    "prior_weight",
    "refinement_head.uniqueness",
    "refinement_head.sigma",
)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    metadata: CheckpointMetadata
    network: nn.Module  # float32, on the CPU, in evaluation mode
    id: str  # a hash of the file

    @property
    def patch_size(self) -> int:
        return cast(int, self.network.patch_size)


def get_default_weights_path(name: str) -> Path:
    return WEIGHTS_DIRECTORY / f"{name}.safetensors"


def save_checkpoint(path: Path, metadata: CheckpointMetadata, network: nn.Module) -> None:
    """Write the current format: kernels in half precision; vectors, such as variances, in full."""
    tensors = {
        name: (tensor.half() if tensor.ndim > 1 else tensor).cpu().contiguous()
        for name, tensor in network.state_dict().items()
    }
    metadata = metadata.model_copy(update={"version": FORMAT_VERSION})
    write_atomic(path, save(tensors, {"crossband": metadata.model_dump_json()}))


def load_checkpoint(path: Path, kind: str | None = None) -> Checkpoint:
    """Load strictly: every tensor is present, finite and of the expected shape, and no other."""
    with prefix_errors(path):
        if (size := path.stat().st_size) > MAX_CHECKPOINT_BYTES:
            raise CrossbandError(f"{size:,} bytes is over the limit of {MAX_CHECKPOINT_BYTES:,}")
        with path.open("rb") as file:
            digest = hashlib.sha256(file.read(size)).hexdigest()
        try:
            with safe_open(path, "pt") as contents:
                metadata = _parse_metadata(contents.metadata() or {})
                tensors = {name: contents.get_tensor(name) for name in contents.keys()}  # noqa: SIM118
        except (SafetensorError, json.JSONDecodeError) as error:
            raise CrossbandError(f"not a readable safetensors checkpoint ({error})") from None
        architecture = metadata.architecture
        if kind not in (None, architecture.kind):
            raise CrossbandError(f"these are {architecture.kind} weights, not {kind} weights")
        if missing := set(architecture.scorers) - metadata.decisions.keys():
            raise CrossbandError(f"the checkpoint has no threshold for {min(missing)}")
        with torch.random.fork_rng(devices=[]):  # loading must not change the caller's seed
            network = architecture.build()
        expected = network.state_dict()
        if metadata.version == 1:
            tensors = _migrate_version_1(tensors, expected)
        _validate_tensors(tensors, expected)
    network.load_state_dict(tensors)
    return Checkpoint(metadata, network.eval(), f"{architecture.kind}-{digest[:12]}")


def _migrate_version_1(tensors: dict[str, Tensor], initial: dict[str, Tensor]) -> dict[str, Tensor]:
    """The `initial` values of the tensors that version 2 added are a working default."""
    migrated = {name: t for name, t in initial.items() if name.startswith(VERSION_2_PREFIXES)}
    for name, tensor in tensors.items():
        module = name.partition(".")[0]
        migrated[name.replace(module, VERSION_1_MODULES.get(module, module), 1)] = tensor
    return migrated


def _parse_metadata(header: dict[str, str]) -> CheckpointMetadata:
    fields = json.loads(header.get("crossband", "null"))
    if not isinstance(fields, dict):
        raise CrossbandError("not a crossband checkpoint; `crossband train` makes one")
    if fields.get("version") not in range(1, FORMAT_VERSION + 1):
        raise CrossbandError(
            f"checkpoint version {fields.get('version')!r} needs another release of crossband; "
            f"this one reads versions 1 to {FORMAT_VERSION}"
        )
    return parse_config(CheckpointMetadata, fields)


def _validate_tensors(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for name in sorted(actual.keys() | expected.keys()):
        if name not in actual:
            raise CrossbandError(f"the checkpoint lacks the tensor {name!r}")
        if name not in expected or actual[name].shape != expected[name].shape:
            raise CrossbandError(f"the checkpoint's tensor {name!r} does not fit its architecture")
        if not actual[name].float().isfinite().all():
            raise CrossbandError(f"the checkpoint's tensor {name!r} is not finite")
