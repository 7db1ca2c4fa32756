"""The input of the commands that need a fixed calibration: `train`, `evaluate` and `bench`."""

from pathlib import Path
from typing import TYPE_CHECKING

from crossband.errors import CrossbandError
from crossband.rig_settings import CalibrationSettings, SourceSettings

if TYPE_CHECKING:
    from crossband.daemon.sources.recordings.base import Recording
    from crossband.geometry import Calibration


class RecordingSettings(CalibrationSettings, SourceSettings):
    def load_calibration(self, path: Path | None = None) -> "Calibration | None":
        """Loads `calibration`; sizes that it omits come from the recording at `path`."""
        from crossband.calib.formats import DIRECTION_HINT, read_calibration_file

        if not self.calibration:
            return None
        file = read_calibration_file(
            self.calibration, self.working_distance, self.calibration_direction
        )
        try:
            calibration, *alternatives = file.get_candidates(None, None)
        except CrossbandError:  # opening a bag can be slow, so it is not done up front
            if not (pair := next(iter(self.open_recording(path)), None)):
                raise
            calibration, *alternatives = file.get_candidates(pair.visible.size, pair.thermal.size)
        if alternatives:
            raise CrossbandError(f"{file.path} does not state its direction: {DIRECTION_HINT}")
        return calibration

    def open_recording(
        self, path: Path | None, calibration: "Calibration | None" = None
    ) -> "Recording":
        from crossband.daemon.sources.rigs import open_rig_recording

        return open_rig_recording(self, path, calibration.time_offset_ns if calibration else 0)
