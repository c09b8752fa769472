"""The `plefka` command. It exits with 0 on success, 2 for bad input, and 1 for a failed run."""

import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer

from .._support.options import naming_flags
from . import contacts, fit, infer, reproduce, sample
from .console import say
from .setup import configure_jax

# These flags are named differently from the library's arguments that they set.
_ARGUMENTS = {
    "--bootstrap": "n_resamples",
    "--hidden": "n_hidden",
    "--permutations": "n_permutations",
    "--restarts": "n_restarts",
    "--samples": "n_samples",
    "--starts": "n_starts",
    "--sweeps": "n_sweeps",
}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command("fit")(fit.command)
app.command("infer")(infer.command)
app.command("contacts")(contacts.command)
app.command("sample")(sample.command)
app.command("reproduce")(reproduce.command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"plefka {version('plefka')}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    _: Annotated[
        bool,
        typer.Option(
            "--version", help="Show the version and exit.", callback=_show_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Mean-field inference and learning in Boltzmann machines."""
    group: Any = context.command
    command = group.commands[context.invoked_subcommand]
    flags = [flag for parameter in command.params for flag in parameter.opts if flag[:2] == "--"]
    names = {flag[2:].replace("-", "_"): flag for flag in flags}
    names |= {_ARGUMENTS[flag]: flag for flag in flags if flag in _ARGUMENTS}
    context.with_resource(naming_flags(names))


def main(arguments: list[str] | None = None) -> None:
    """Run the `plefka` command with these arguments, or by default with those of the process."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # the terminal may lack a name's letters
    configure_jax()
    try:
        app(arguments, prog_name="plefka")
    except ValueError as error:
        say(f"Error: {error}")
        sys.exit(2)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        say(f"Error: {place}{error.strerror or error}. Check the path and its permissions.")
        sys.exit(2)
    except MemoryError:
        say("Error: The command ran out of memory. Use fewer rows or columns.")
        sys.exit(1)
