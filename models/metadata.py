"""The metadata of a checkpoint. Field names are keys of the file format."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, JsonValue
from torch import Tensor

from crossband.documents import StrictModel
from crossband.models.cae import CaeArchitecture
from crossband.models.dense import DenseMatchNet
from crossband.models.encoder import EncoderShape, Width
from crossband.models.twochnet import TwoChNetArchitecture

FORMAT_VERSION = 2


class DenseArchitecture(EncoderShape):
    kind: Literal["dense"] = "dense"
    scorers: ClassVar = ("dense",)
    preprocessing: Literal["local-contrast"] = "local-contrast"
    descriptors: Width = 32
    phases: Width = 16  # the channels that encode sub-cell offsets
    # The defaults of these three are what version 1 checkpoints were trained with.
    wide_descriptors: Width = 32
    window_radius: int = Field(6, ge=2, le=12)  # cells of 4 pixels
    refinement_width: int = Field(default=128, ge=2, le=512, multiple_of=2)

    def build(self) -> DenseMatchNet:
        return DenseMatchNet(
            self,
            self.descriptors,
            self.phases,
            min(self.wide_descriptors, self.descriptors),
            self.window_radius,
            self.refinement_width,
        )


Architecture = Annotated[
    DenseArchitecture | CaeArchitecture | TwoChNetArchitecture, Field(discriminator="kind")
]


class ScoreCalibration(StrictModel):
    """The logistic fit from a scorer's raw output to its published score, and its threshold."""

    slope: float
    intercept: float
    threshold: float = Field(ge=0, le=1)
    raw_threshold: float = 0.0  # for the paper preset

    def to_probability(self, raw: Tensor) -> Tensor:
        return (self.slope * raw + self.intercept).sigmoid()


class CheckpointMetadata(StrictModel):
    version: int = FORMAT_VERSION
    architecture: Architecture
    decisions: dict[str, ScoreCalibration]  # by scorer name
    training: dict[str, JsonValue]  # the recipe, the data sets and the held-out figures
