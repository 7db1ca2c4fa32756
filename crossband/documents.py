"""Small user-edited files: strict parsing, one-line errors and atomic writes."""

import difflib
import json
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from crossband.destinations import stage_outputs
from crossband.errors import CrossbandError
from crossband.redaction import redact_secrets

MAX_DOCUMENT_BYTES = 1_000_000

Model = TypeVar("Model", bound=BaseModel)


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


@contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Prefixes the message of each error in the block with `path`."""
    try:
        yield
    except CrossbandError as error:
        raise CrossbandError(f"{path}: {error}") from None
    except OSError as error:
        raise CrossbandError(f"{path}: {error.strerror or error}") from None


def read_document(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(content) > MAX_DOCUMENT_BYTES:
        raise CrossbandError(f"the file is over the limit of {MAX_DOCUMENT_BYTES:,} bytes")
    if not content.strip():
        raise CrossbandError("the file is empty")
    return content


def decode_text(content: bytes) -> str:
    """Decodes a numeric file; undecodable bytes can only be in a label, and are replaced."""
    text = content.decode(json.detect_encoding(content), errors="replace")
    return "\n".join(unicodedata.normalize("NFKC", text).splitlines()) + "\n"


def parse_yaml(content: bytes) -> Any:
    """Leaves scalars as strings for a pydantic model, since YAML 1.1 misreads `1e-05` and `010`."""
    try:
        return yaml.load(content, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise CrossbandError(f"not valid YAML{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise CrossbandError("not valid YAML: save it as UTF-8 text") from None


def parse_config(model: type[Model], data: Any) -> Model:
    """Validates `data`; the error names the first invalid key and its value."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A misspelled key is also a missing key; the former is the more useful error.
        problem = min(error.errors(), key=lambda entry: entry["type"] != "extra_forbidden")
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        similar = difflib.get_close_matches(key.lower(), model.model_fields, n=1)
        raise CrossbandError(f"unknown key {key!r}" + "".join(f"; is it {k!r}?" for k in similar))
    if problem["type"] == "missing":
        raise CrossbandError(f"{key} is missing")
    if problem["type"] == "model_type":
        raise CrossbandError(f"{key or 'the file'} must hold lines of 'key: value'")
    actual = ""
    if isinstance(value := problem["input"], str):
        # Redacted before truncation, which could remove the "@" that ends a password.
        actual = f", not {redact_secrets(value[:2000])[:40]!r}"
    raise CrossbandError(f"{key}: {problem['msg']}{actual}")


def write_atomic(path: Path, content: bytes) -> None:
    """Replaces a file in one step, so that a kill or a full disk leaves the old one."""
    with stage_outputs(path) as (temporary_path,):
        temporary_path.write_bytes(content)


class _TextLoader(yaml.BaseLoader):
    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("", "~", "null", "Null", "NULL")
        return None if is_null else super().construct_scalar(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise CrossbandError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
            seen.add(key.value)
        return mapping
