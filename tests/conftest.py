import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings
from processes import Daemon

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("CROSSBAND_DATA", Path(__file__).parents[2] / "shared/data"))
    if not directory.is_dir():
        pytest.skip("needs the real recordings: set CROSSBAND_DATA")
    return directory


@pytest.fixture
def start_daemon(tmp_path):
    """Starts `crossband ARGUMENTS` on free ports, and kills it when the test ends."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            Daemon(arguments, tmp_path, **options)
        )
