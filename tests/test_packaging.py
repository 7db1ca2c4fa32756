"""The package metadata, and the command's start-up."""

import sys
from configparser import ConfigParser

import pytest
from processes import ROOT, run_checked, run_crossband

import crossband


def test_setup_cfg_agrees_with_pyproject():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    legacy = ConfigParser()
    legacy.read(ROOT / "setup.cfg")
    assert legacy["options"]["python_requires"] == project["requires-python"]
    assert legacy["options"]["install_requires"].strip().splitlines() == project["dependencies"]
    for extra in ("ros", "export"):
        requirements = legacy["options.extras_require"][extra].split("; ")
        assert requirements == project["optional-dependencies"][extra]


def test_version_is_printed():
    assert run_crossband("--version").stdout == f"crossband {crossband.__version__}\n"


def test_help_imports_no_numerical_library():
    output = run_checked(sys.executable, "-X", "importtime", "-m", "crossband", "replay", "--help")
    modules = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "typer" in modules and not {"numpy", "cv2", "av", "torch", "zmq"} & modules
