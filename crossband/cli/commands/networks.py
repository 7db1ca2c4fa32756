"""`crossband bench` and `crossband export`."""

from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from time import perf_counter

from crossband.cli.options import register_command
from crossband.cli.recordings import RecordingSettings
from crossband.daemon.settings import MatcherSettings, NetworkSettings
from crossband.destinations import check_output_path
from crossband.errors import CrossbandError
from crossband.models.matching.config import ScorerName
from crossband.settings import argument, option


class BenchSettings(MatcherSettings, RecordingSettings):
    path: Path | None = argument(None, "A recording. [default: the simulated rig]")
    pairs: int = option(100, "The maximum pair count; each is matched once.", "N", (2, 10**9))
    as_json: bool = option(False, "Print JSON instead of tables.", flag="--json")


class ExportSettings(NetworkSettings):
    scorer: ScorerName = argument(..., "The network to export.")
    output: Path | None = option(None, "[default: SCORER.onnx]", "FILE", is_output=True)
    overwrite: bool = option(False, "Replace an existing output.")


@register_command("bench")
def run_benchmark(settings: BenchSettings) -> None:
    """Time matching on this machine: by stage, with memory and start-up."""
    start_time = perf_counter()
    from crossband.cli.tables import print_tables
    from crossband.models.matching.benchmark import benchmark_matcher
    from crossband.models.matching.matcher import Matcher
    from crossband.simulation.rig import SimulatedRig

    calibration = settings.load_calibration(settings.path)
    if settings.path or settings.visible or settings.thermal:
        recording = islice(settings.open_recording(settings.path, calibration), settings.pairs)
        images = ((pair.visible.image, pair.thermal.image) for pair in recording)
    else:
        rig = SimulatedRig()
        images = (
            (rig.render_visible(number), rig.render_thermal(number))
            for number in range(settings.pairs)
        )
    matcher = Matcher(calibration, **settings.get_matcher_arguments())
    print_tables(benchmark_matcher(matcher, images, start_time).items(), settings.as_json)


@register_command("export")
def export_network(settings: ExportSettings) -> None:
    """Write a network as ONNX, with dynamic sizes."""
    output = settings.output or Path(f"{settings.scorer}.onnx")
    check_output_path(output, settings.overwrite)
    if not find_spec("onnxscript"):
        raise CrossbandError("exporting needs crossband's `export` extra: pip install '.[export]'")
    from crossband.documents import write_atomic
    from crossband.models.export import export_onnx
    from crossband.models.matching.scorers import load_checkpoints

    checkpoints = load_checkpoints(
        settings.scorer, settings.preset, settings.spectrum, settings.weights
    )
    write_atomic(output, export_onnx(checkpoints[1], settings.scorer))
    print(f"Wrote {output}")
