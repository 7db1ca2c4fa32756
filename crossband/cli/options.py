"""The option system: a command is a function of one `Settings` object, whose fields are its flags.

class GreetSettings(ThreadSettings):
    name: str = option("world", "Whom to greet.")

@register_command("greet")
def print_greeting(settings: GreetSettings) -> None: ...
"""

import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from crossband.cli.input_protection import check_outputs_are_not_inputs
from crossband.settings import Settings

Command = TypeVar("Command", bound=Callable[[Any], None])

COMMANDS: dict[str, Callable[..., None]] = {}  # typer callbacks, by command name

_THREAD_VARIABLES = "OPENCV_FOR_THREADS_NUM", "OMP_NUM_THREADS", "MKL_NUM_THREADS"


def register_command(name: str) -> Callable[[Command], Command]:
    """Makes a function of `settings` the command `name`; its docstring is the help text."""

    def add_command(command: Command) -> Command:
        settings_type = inspect.signature(command).parameters["settings"].annotation

        def invoke_command(context: typer.Context, **values: Any) -> None:
            flags = {key: value for key, value in values.items() if _is_explicit(context, key)}
            command(_load_settings(settings_type, flags))

        parameters = [_create_parameter(settings_type, key) for key in settings_type.model_fields]
        parameters.sort(key=lambda parameter: parameter.default is not parameter.empty)
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.insert(0, inspect.Parameter("context", kind, annotation=typer.Context))
        invoke_command.__doc__ = command.__doc__
        invoke_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        invoke_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        COMMANDS[name] = invoke_command
        return command

    return add_command


def _load_settings(settings_type: type[Settings], flags: dict[str, Any]) -> Settings:
    """Merges the flags over the config file, and applies the thread limit."""
    from_file = {}
    if config_path := flags.get("config"):
        from crossband.daemon.config import read_config

        keys = settings_type.list_fields("is_config_key")
        from_file = {key: value for key, value in read_config(config_path).items() if key in keys}
    settings = settings_type.parse_flags(from_file | flags)
    check_outputs_are_not_inputs(settings)
    if thread_count := getattr(settings, "threads", None):  # before torch or OpenCV reads them
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(thread_count)))
    return settings


def _create_parameter(settings_type: type[Settings], name: str) -> inspect.Parameter:
    field, traits = settings_type.model_fields[name], settings_type.get_traits(name)
    text: dict[str, Any] = {"help": field.description, "metavar": traits["metavar"]}
    if traits["is_positional"]:
        declaration = typer.Argument(**text)
    else:
        declaration = typer.Option(settings_type.get_flag(name), **text)
    annotation: Any = Annotated[field.annotation, declaration]
    default = inspect.Parameter.empty if field.is_required() else field.default
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if default == [] else default,
        annotation=annotation,
    )


def _is_explicit(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"
