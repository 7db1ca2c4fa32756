"""Outputs are replaced together or not at all."""

from pathlib import Path

import pytest

from crossband import CrossbandError
from crossband.destinations import stage_outputs


@pytest.fixture
def outputs(tmp_path):
    """An existing file, a new file and an existing directory."""
    (tmp_path / "old.txt").write_text("old")
    (tmp_path / "old.txt").chmod(0o600)
    (tmp_path / "images").mkdir()
    (tmp_path / "images/old.png").write_text("old")
    return tmp_path / "old.txt", tmp_path / "new.txt", tmp_path / "images"


def read_tree(root):
    return {str(p.relative_to(root)): p.is_file() and p.read_text() for p in root.rglob("*")}


def write_outputs(first, second, directory):
    directory.mkdir()
    for path in (first, second, directory / "new.png"):
        path.write_text("new")


def test_success_replaces_every_output_and_keeps_permissions(outputs, tmp_path):
    with stage_outputs(*outputs) as staged:
        write_outputs(*staged)
    expected = {"old.txt": "new", "new.txt": "new", "images": False, "images/new.png": "new"}
    assert read_tree(tmp_path) == expected
    assert outputs[0].stat().st_mode & 0o777 == 0o600


def test_an_interrupt_replaces_nothing(outputs, tmp_path):
    expected = read_tree(tmp_path)
    with pytest.raises(KeyboardInterrupt), stage_outputs(*outputs) as staged:
        write_outputs(*staged)
        raise KeyboardInterrupt
    assert read_tree(tmp_path) == expected


def test_a_failed_replacement_restores_the_earlier_ones(outputs, tmp_path, monkeypatch):
    expected, replace = read_tree(tmp_path), Path.replace

    def fail_on_directory(source, target):
        if source.name == "images":
            raise PermissionError(13, "Permission denied", str(source))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_on_directory)
    with pytest.raises(CrossbandError) as error, stage_outputs(*outputs) as staged:
        write_outputs(*staged)
    assert str(error.value) == f"{outputs[2]}: Permission denied"
    assert read_tree(tmp_path) == expected
