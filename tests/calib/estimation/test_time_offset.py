from dataclasses import replace

import pytest

from crossband.calib.estimation.time_offset import VideoClip, estimate_time_offset
from crossband.frames import Frame, Pair
from crossband.simulation.rig import SimulatedRig


def estimate_rig_offset(rig, frames):
    clip = VideoClip()
    for n in range(frames):
        clip.add_pair(
            Pair(
                *(
                    Frame(render(n), n, rig.get_time_ns(n))
                    for render in (rig.render_visible, rig.render_thermal)
                )
            )
        )
    return estimate_time_offset(clip, replace(rig, thermal_shift=(8, 4)).get_calibration())


@pytest.mark.parametrize(("seconds", "fps"), [(0, 30), (0.15, 30), (-0.4, 30), (0.25, 8.6)])
def test_the_time_offset_is_estimated_to_within_a_frame(seconds, fps):
    rig = SimulatedRig(thermal_size=(320, 240), time_offset=seconds, fps=fps)
    assert estimate_rig_offset(rig, 80) / 1e9 == pytest.approx(seconds, abs=1 / 30)


@pytest.mark.parametrize("settings", [{"motion": 0}, {"time_offset": -4.1}])
def test_no_offset_is_claimed_where_the_motion_cannot_show_it(settings):
    assert (
        estimate_rig_offset(
            replace(SimulatedRig(parallax=0, thermal_size=(320, 240)), **settings), 80
        )
        is None
    )
