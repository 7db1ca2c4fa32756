"""Reads settings from a YAML config file."""

from pathlib import Path
from typing import Any

from pydantic import ConfigDict, create_model

from crossband.daemon.settings import ReplaySettings
from crossband.daemon.sources.recordings.layouts import VIDEO_SUFFIXES
from crossband.daemon.sources.transforms import is_mask_path
from crossband.documents import parse_config, parse_yaml, prefix_errors, read_document
from crossband.errors import CrossbandError
from crossband.rig_settings import SIMULATED, parse_integers

_KEY_TYPES: dict[str, Any] = {
    name: (ReplaySettings.model_fields[name].annotation, None)
    for name in ReplaySettings.list_fields("is_config_key")
}
_ConfigFile = create_model("ConfigFile", __config__=ConfigDict(extra="forbid"), **_KEY_TYPES)


def read_config(path: Path) -> dict[str, Any]:
    """Returns the values in the file, by field name; relative paths start at its directory.

    One file serves every command of a rig, so all keys are validated, whichever are used.
    """
    with prefix_errors(path):
        if path.is_dir() or path.suffix.lower() in (*VIDEO_SUFFIXES, ".bag", ".mcap", ".db3"):
            raise CrossbandError("not a config file; for a recording, use `crossband replay`")
        document = parse_yaml(read_document(path))
        if isinstance(document, dict):
            if "homography" in document:
                raise CrossbandError("this is a calibration, not a config file: use --calibration")
            document = _normalize_entries(document)
        values = parse_config(_ConfigFile, document).model_dump(exclude_unset=True)
        ReplaySettings.parse_flags(values)
    return {name: _resolve_paths(name, value, path.parent) for name, value in values.items()}


def _normalize_entries(document: dict[str, Any]) -> dict[str, Any]:
    """Accepts keys with dashes, and sizes and boxes as YAML lists."""
    values = {}
    for key, value in document.items():
        name = str(key).replace("-", "_")
        if name in values:
            raise CrossbandError(f"{key} is given twice")
        if name.endswith("_mask"):
            masks = _join_integers(value)
            value = list(map(_join_integers, masks)) if isinstance(masks, list) else [masks]
        values[name] = _join_integers(value) if name.endswith(("_size", "_crop")) else value
    return values


def _join_integers(value: Any) -> Any:
    is_text_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
    if is_text_list and value and all(parse_integers(item, 1) for item in value):
        return ",".join(value)
    return value


def _resolve_paths(name: str, value: Any, directory: Path) -> Any:
    def resolve_path(path: str | Path) -> Path:
        return directory / Path(path).expanduser()

    if isinstance(value, Path):
        return resolve_path(value)
    if name.endswith("_mask"):
        return [str(resolve_path(mask)) if is_mask_path(mask) else mask for mask in value]
    is_source = name in ("visible", "thermal") and value
    if is_source and not (value.isdecimal() or "://" in value or value == SIMULATED):
        return str(resolve_path(value))
    return value
