"""Training settings, and the named recipes for each network."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from crossband.documents import StrictModel, parse_config, parse_yaml, prefix_errors, read_document
from crossband.errors import CrossbandError
from crossband.models.cae import CaeArchitecture
from crossband.models.metadata import Architecture, DenseArchitecture
from crossband.models.patch_codes import EncoderArchitecture
from crossband.models.twochnet import TwoChNetArchitecture


class TrainingConfig(StrictModel):
    """One recipe. The field names are the keys of a `--recipe` file."""

    architecture: Architecture
    steps: int = Field(ge=0)
    batch: int = Field(ge=2, le=4096)
    minutes: float | None = Field(None, gt=0)  # fit the schedule to this duration, not to `steps`
    seed: int = Field(0, ge=0, lt=2**31)
    optimizer: Literal["adamw", "soap", "rmsprop", "sgd"] = "adamw"
    learning_rate: float = Field(gt=0)
    # Dense only: the modules that keep their weights, and run in their faster inference form.
    frozen: tuple[Literal["encoder", "wide_search", "aggregation", "refinement_head"], ...] = ()
    # Dense only: keep the encoder's BatchNorm statistics, which a few crops estimate poorly.
    fixed_batch_norm: bool = False
    # Prune the initial weights to `architecture`, and train it to imitate them.
    distill: bool = False
    reuse: int = Field(1, ge=1, le=16)  # steps for each new batch, as sampling is slow on a CPU
    weight_decay: float = Field(0.05, ge=0)
    schedule: Literal["cosine", "constant"] = "cosine"
    rounds: int = Field(1, ge=1)  # each refills the cache of pairs and realigns them
    pool_megapixels: int = Field(400, ge=2)  # the cache's capacity; a megapixel takes 4 MB
    realign: bool = True
    augment: bool = True
    crop: int = Field(256, ge=96, le=512, multiple_of=32)  # side of a training crop, in pixels
    pseudo_thermal: float = Field(0.2, ge=0, le=1)  # fraction synthesized from the color image
    inverted: float = Field(0.3, ge=0, le=1)  # fraction inverted to black-hot
    degraded: float = Field(0, ge=0, le=1)  # fraction that are faint, noisy and compressed
    periodic: float = Field(0.18, ge=0, le=1)  # fraction of crops with a repeating region
    overlays: float = Field(0.22, ge=0, le=1)  # fraction of crops with text or graphics burnt in
    near_misses: float = Field(0.2, ge=0, le=1)  # fraction of negative patches that are nearby
    tolerance_px: int | None = None  # patch networks: replaces the encoder architecture's
    contrast: float = Field(1.0, ge=0)  # cae: weight of the contrastive loss on decoded patches
    unimodal_loss: Literal["mse", "dssim"] = "mse"  # cae


_AS_PUBLISHED = {
    "schedule": "constant",
    "realign": False,
    "augment": False,
    "pseudo_thermal": 0,
    "near_misses": 0,
    "contrast": 0,
}
_PAPER_2CHNET = _AS_PUBLISHED | {
    "steps": 4_000,
    "batch": 80,
    "optimizer": "sgd",
    "learning_rate": 0.05,
    "weight_decay": 7e-4,
}
_BEST_PATCHES = {
    "steps": 1_400,
    "batch": 32,
    "crop": 128,
    "periodic": 0,  # the dense network rejects repeating structure and overlays
    "overlays": 0,
    "degraded": 0.55,
    "pseudo_thermal": 0.1,
    "near_misses": 0.05,
    "optimizer": "soap",
    "learning_rate": 1.2e-3,
    "pool_megapixels": 200,
}
_FINE_TUNE = {"steps": 600, "learning_rate": 3e-4}
_FINE_TUNE_PATCHES = _BEST_PATCHES | _FINE_TUNE
_DISTILL = {
    "distill": True,
    "steps": 8_000,
    "batch": 6,
    "crop": 160,
    "reuse": 6,
    "optimizer": "soap",
    "learning_rate": 4e-3,
    "weight_decay": 0,
    "realign": False,
    "pool_megapixels": 600,
}
_DISTILL_PATCHES = _BEST_PATCHES | _DISTILL | {"steps": 3_500, "batch": 12, "crop": 96}
_SHIPPED_SHAPE: dict = {"thermal_filters": 24}  # patch networks start from the dense encoder
_ARCHITECTURES: dict[str, Architecture] = {
    "dense": DenseArchitecture(**_SHIPPED_SHAPE, wide_descriptors=16, window_radius=4),
    "cae": CaeArchitecture(encoder=EncoderArchitecture(**_SHIPPED_SHAPE)),
    "2chnet": TwoChNetArchitecture(encoder=EncoderArchitecture(**_SHIPPED_SHAPE, code_channels=8)),
}
_STUDENT_SHAPE: dict = {"filters": 16, "thermal_filters": 16, "widths": (32, 32, 32)}

RECIPES: dict[str, dict[str, dict]] = {
    "dense": {
        "best": {
            "steps": 30_000,
            "batch": 32,
            "crop": 384,
            "learning_rate": 3e-3,
            "rounds": 2,
            "pool_megapixels": 600,
        },
        "fine-tune": _FINE_TUNE | {"batch": 8, "crop": 192, "rounds": 2},
        "distill": _DISTILL
        | {
            # An output_width under the count of descriptors and phases would limit their rank.
            "architecture": _ARCHITECTURES["dense"].model_copy(
                update=_STUDENT_SHAPE | {"output_width": 48}
            ),
            "fixed_batch_norm": True,
            "degraded": 0.15,
            "periodic": 0.1,
        },
    },
    "cae": {
        "best": _BEST_PATCHES | {"contrast": 0.5},
        "fine-tune": _FINE_TUNE_PATCHES,
        "distill": _DISTILL_PATCHES
        | {"architecture": CaeArchitecture(encoder=EncoderArchitecture(**_STUDENT_SHAPE))},
        "paper": _AS_PUBLISHED
        | {
            "architecture": CaeArchitecture(preprocessing="unit"),
            "steps": 3_000,
            "batch": 50,
            "optimizer": "rmsprop",
            "learning_rate": 1e-4,
            "weight_decay": 0,
        },
    },
    "2chnet": {
        "best": _BEST_PATCHES,
        # Outdoor near-infrared pairs are up to 10 px apart.
        "nir": _FINE_TUNE_PATCHES | {"tolerance_px": 8, "realign": False, "batch": 24, "crop": 96},
        "fine-tune": _FINE_TUNE_PATCHES,
        "distill": _DISTILL_PATCHES
        | {
            "architecture": TwoChNetArchitecture(
                encoder=EncoderArchitecture(**_STUDENT_SHAPE, code_channels=8)
            )
        },
        "paper": _PAPER_2CHNET | {"architecture": TwoChNetArchitecture(preprocessing="zero-mean")},
        "paper-reduced": _PAPER_2CHNET
        | {"architecture": TwoChNetArchitecture(preprocessing="zero-mean", reduced=True)},
    },
}


def load_training_config(
    kind: str, recipe: str, initial: Architecture | None = None, **overrides: object
) -> TrainingConfig:
    """Load a recipe for one kind of network.

    Args:
        kind: "dense", "cae" or "2chnet".
        recipe: A key of RECIPES[kind], or the path of a YAML file of changes to "best".
        initial: The architecture of the weights to start from. It replaces the recipe's, unless
            that distills them.
        **overrides: Fields that replace the recipe's, unless they are None.

    Returns:
        The validated settings.

    Raises:
        CrossbandError: The recipe is unknown, or a field is invalid.
    """
    recipes = RECIPES[kind]
    fields = {"architecture": _ARCHITECTURES[kind]} | recipes.get(recipe, recipes["best"])
    if recipe not in recipes:
        if not (path := Path(recipe)).is_file():
            raise CrossbandError(
                f"unknown recipe {recipe!r}; {kind} has {', '.join(recipes)}, or name a file"
            )
        with prefix_errors(path):
            document = parse_yaml(read_document(path))
            merged = fields | document if isinstance(document, dict) else document
            fields = dict(parse_config(TrainingConfig, merged))
    fields |= {key: value for key, value in overrides.items() if value is not None}
    if initial and not fields.get("distill"):
        fields["architecture"] = initial
    config = parse_config(TrainingConfig, fields)
    if config.architecture.kind != kind:
        raise CrossbandError(f"{recipe}: architecture is {config.architecture.kind}, not {kind}")
    if (config.frozen or config.fixed_batch_norm) and kind != "dense":
        raise CrossbandError(
            f"{recipe}: `frozen` and `fixed_batch_norm` are for dense, not for {kind}"
        )
    architecture = config.architecture.model_dump()
    if config.tolerance_px is not None and architecture.get("encoder"):  # also when fine-tuning
        architecture["encoder"]["tolerance_px"] = config.tolerance_px
    return parse_config(TrainingConfig, fields | {"architecture": architecture})
