"""The base of all settings. Each field of a command's settings is a flag or an argument."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from crossband.errors import CrossbandError

SettingsType = TypeVar("SettingsType", bound="Settings")


def option(
    default: Any,
    help: str,
    metavar: str | None = None,
    within: tuple[float, float] | None = None,
    *,
    flag: str | None = None,
    is_config_key: bool = False,
    is_positional: bool = False,
    is_output: bool = False,
) -> Any:
    """Declares a field that is a command-line flag only.

    Args:
        default: The default value; `...` makes the field required.
        help: The text in `--help`.
        metavar: The value's placeholder in `--help`.
        within: The inclusive range of a number.
        flag: The flag, if it is not the field's name with dashes.
        is_config_key: The field is also read from the config file.
        is_positional: The field is an argument instead of a flag.
        is_output: The command writes this path.
    """
    minimum, maximum = within or (None, None)
    traits: dict[str, Any] = {"metavar": metavar, "within": within, "flag": flag}
    traits |= {"is_config_key": is_config_key, "is_positional": is_positional}
    traits |= {"is_output": is_output}
    return Field(default, description=help, ge=minimum, le=maximum, json_schema_extra=traits)


def setting(
    default: Any,
    help: str,
    metavar: str | None = None,
    within: tuple[float, float] | None = None,
    *,
    is_output: bool = False,
) -> Any:
    """Declares a field that is both a flag and a config key. See `option`."""
    return option(default, help, metavar, within, is_config_key=True, is_output=is_output)


def argument(default: Any, help: str, metavar: str | None = None, is_output: bool = False) -> Any:
    """Declares a field that is a positional argument. See `option`."""
    return option(default, help, metavar, is_positional=True, is_output=is_output)


class Settings(BaseModel):
    """Immutable settings; subclasses combine groups of fields by inheritance."""

    # A validator is built on first use, so that `--help` builds none.
    model_config: ClassVar = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def get_traits(cls, name: str) -> Any:
        """Returns the keyword arguments of `option` that the field was declared with."""
        return cls.model_fields[name].json_schema_extra

    @classmethod
    def get_flag(cls, name: str) -> str:
        return cls.get_traits(name)["flag"] or "--" + name.replace("_", "-")

    @classmethod
    def list_fields(cls, trait: str) -> list[str]:
        return [name for name in cls.model_fields if cls.get_traits(name)[trait]]

    def list_input_paths(self) -> list[tuple[str, Path]]:
        """Every other value that can be a path, with the name of its flag or argument."""
        inputs = []
        for name, field in type(self).model_fields.items():
            traits, value = self.get_traits(name), getattr(self, name)
            if not traits["is_output"] and "Literal" not in str(field.annotation):
                label = name.upper() if traits["is_positional"] else self.get_flag(name)
                values = value if isinstance(value, list) else [value]
                inputs += [(label, Path(item)) for item in values if isinstance(item, str | Path)]
        return inputs

    def list_output_paths(self) -> list[Path]:
        """Every path that the command writes. Override it to add derived and default paths."""
        return [path for name in self.list_fields("is_output") if (path := getattr(self, name))]

    @classmethod
    def parse_flags(cls: type[SettingsType], values: Mapping[str, Any]) -> SettingsType:
        """Validates `values`, by field name.

        Raises:
            CrossbandError: Names the flag and the value of the first invalid field.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
        if isinstance(cause := problem.get("ctx", {}).get("error"), CrossbandError):
            raise cause
        name = str(problem["loc"][0])
        within = cls.get_traits(name)["within"]
        rule = " must be {:,} to {:,}".format(*within) if within else f": {problem['msg']}"
        raise CrossbandError(f"{cls.get_flag(name)}{rule}, not {problem['input']!r}")


CONFIG_HELP = "A YAML file with the same names as the flags, which override it."


class ConfigFileSettings(Settings):
    """The base of every group that has config keys."""

    config: Path | None = option(None, CONFIG_HELP, "FILE")


class ThreadSettings(ConfigFileSettings):
    threads: int | None = setting(None, "The thread limit of every library.", "N", (1, 256))
