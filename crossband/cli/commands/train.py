"""`crossband train` and `crossband evaluate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Literal

from crossband.cli.options import register_command
from crossband.cli.recordings import RecordingSettings
from crossband.daemon.settings import DeviceSettings, NetworkSettings
from crossband.destinations import check_output_path
from crossband.errors import CrossbandError
from crossband.models.matching.config import ScorerName
from crossband.rig_settings import SIMULATED
from crossband.settings import argument, option

if TYPE_CHECKING:
    from crossband.training.data.datasets import Sample


class DatasetSettings(DeviceSettings, RecordingSettings):
    data: list[Path] | None = argument(None, "Recordings, as `replay` takes them.")


class TrainSettings(DatasetSettings):
    network: Literal["dense", "cae", "2chnet"] = argument(..., "The network to train.")
    output: Path | None = option(
        None, "The checkpoint to write. [default: NETWORK.safetensors]", "FILE", is_output=True
    )
    overwrite: bool = option(False, "Replace an existing output.")
    recipe: str | None = option(
        None,
        "best, fine-tune, distill, paper, paper-reduced, nir, or a YAML file of changes to best. "
        "[default: best, or fine-tune with --from]",
    )
    initial_weights: str | None = option(
        None, "A checkpoint to fine-tune, or `shipped`.", "FILE", flag="--from"
    )
    validation_data: list[Path] | None = option(
        None,
        "Hold out this recording, instead of a tenth of the scenes. Repeatable.",
        flag="--validate",
    )
    steps: int | None = option(None, "Overrides the recipe's.")
    batch: int | None = option(None, "Overrides the recipe's.")
    minutes: float | None = option(None, "Train for this long, instead of a step count.")
    seed: int | None = option(None, "Overrides the recipe's.")
    compile: bool = option(False, "Use torch.compile, which is faster on long GPU runs.")

    def list_output_paths(self) -> list[Path]:
        """The checkpoint, its loss curves, and the state of an unfinished run."""
        output = self.output or Path(f"{self.network}.safetensors")
        side_names = f"{output.stem}.curves.csv", f"{output.name}.resume"
        return [output, *(output.parent / name for name in side_names)]


class EvaluateSettings(NetworkSettings, DatasetSettings):
    scorer: ScorerName = argument(..., "The network to evaluate.")
    pairs: int = option(50, "The maximum pair count.", "N", (1, 500))
    keypoints: int | None = option(None, "The maximum per pair. [default: all]", "N", (1, 10**9))
    picture: Path | None = option(
        None, "A new PNG file for the CAE's decoded patches.", "FILE", is_output=True
    )
    as_json: bool = option(False, "Print JSON instead of tables.", flag="--json")


@contextmanager
def open_samples(settings: DatasetSettings, required: bool = True) -> Iterator[list["Sample"]]:
    """Lists the pairs of `settings.data`; if `required` and there is none, of the two sources."""
    from crossband.training.data.datasets import list_samples

    if settings.visible == SIMULATED:
        raise CrossbandError(f"--visible {SIMULATED} never ends: `crossband record` it first")
    paths: list[Path | None] = [*settings.data] if settings.data else [None] * required
    with TemporaryDirectory(prefix="crossband-") as directory:
        samples = []
        for path in paths:
            calibration = settings.load_calibration(path)
            recording = settings.open_recording(path, calibration)
            name = path.resolve().name if path else "recording"
            samples += list_samples(name, recording, calibration, Path(directory))
        yield samples


@register_command("train")
def train_network(settings: TrainSettings) -> None:
    """Train a network on recordings, with no labels. Repeat a stopped command to resume it."""
    from rich.progress import Progress, TimeElapsedColumn

    from crossband.cli.tables import console, print_table
    from crossband.models.checkpoint import get_default_weights_path, load_checkpoint
    from crossband.models.inference.backend import select_device
    from crossband.training.config import load_training_config
    from crossband.training.job import TrainingJob

    network = settings.network
    output, curves_file, _ = output_paths = settings.list_output_paths()
    check_output_path(output, settings.overwrite)
    check_output_path(curves_file, settings.overwrite)
    initial = None
    if name := settings.initial_weights:
        path = get_default_weights_path(network) if name == "shipped" else Path(name)
        initial = load_checkpoint(path, network)
    config = load_training_config(
        network,
        settings.recipe or ("fine-tune" if initial else "best"),
        initial.metadata.architecture if initial else None,
        **settings.model_dump(include={"steps", "batch", "minutes", "seed"}),
    )
    validation = {"data": settings.validation_data, "visible": None, "thermal": None}
    with (
        open_samples(settings) as samples,
        open_samples(settings.model_copy(update=validation), required=False) as held_out,
    ):
        device = select_device(settings.device)
        job = TrainingJob(config, samples, held_out, output_paths, device, initial)
        console.print(
            f"{'Resuming' if job.state_file.exists() else 'Training'} {network} on {job.device}: "
            f"{len(job.samples)} pairs, and {len(job.held_out)} held out"
        )
        with Progress(*Progress.get_default_columns(), TimeElapsedColumn(), console=console) as bar:
            task = bar.add_task(network, total=1)
            metrics = job.run(lambda done: bar.update(task, completed=done), settings.compile)
    print_table("On held-out pairs", [{"scorer": name} | row for name, row in metrics.items()])
    console.print(f"Wrote {output}")


@register_command("evaluate")
def evaluate_network(settings: EvaluateSettings) -> None:
    """Measure weights on aligned recordings: on patches as the papers do, and as a matcher."""
    from crossband.cli.tables import print_tables
    from crossband.training.evaluation.report import Evaluator, load_test_pairs

    if image_path := settings.picture:
        if not settings.scorer.startswith("cae"):
            raise CrossbandError(f"--picture shows decoded patches, which {settings.scorer} lacks")
        if image_path.suffix.lower() != ".png":
            raise CrossbandError(f"--picture must name a .png file, not {image_path}")
        check_output_path(image_path, overwrite=False, advice="--picture must name a new .png file")
    evaluator = Evaluator(
        settings.scorer, settings.preset, settings.spectrum, settings.weights, settings.device
    )
    with open_samples(settings) as samples:
        pairs = load_test_pairs(samples, settings.pairs)
    if image_path:
        image_path.write_bytes(evaluator.encode_figure(pairs))
    print_tables(evaluator.generate_tables(pairs, settings.keypoints), settings.as_json)
