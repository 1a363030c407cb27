"""The ``singax`` program: its table of commands, and the flags that come before a command."""

import gc
import importlib
import importlib.util
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from singax.base.errors import InputError
from singax.base.trust import set_trust
from singax.base.version import __version__
from singax.cli import convert, draw, jobs, plan, profile, report, runs, sweep, train
from singax.cli.output import command
from singax.processes.children import set_plugins

# Plain help: importing Rich for it would double the time that --help takes.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "init": jobs.init,
    "check": jobs.check,
    "train": train.train,
    "launch": train.launch,
    "plan": plan.plan,
    "eval": runs.evaluate,
    "predict": runs.predict,
    "export": runs.export,
    "convert": convert.convert,
    "generate": runs.generate,
    "bench": jobs.bench,
    "profile": profile.profile,
    "draw": draw.draw,
    "report": report.report,
    "runs": sweep.runs,
    "sweep": sweep.sweep,
    "schema": jobs.schema,
}
for name, function in _COMMANDS.items():
    app.command(name)(function)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"singax {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    plugins: Annotated[
        list[str] | None,
        typer.Option(
            "--plugin",
            metavar="FILE_OR_MODULE",
            help="Run this Python first, so that jobs can name what it registers. Repeats.",
        ),
    ] = None,
    trust: Annotated[
        bool,
        typer.Option(
            "--trust", help="Let the job file set Slurm's set-up lines or Dask's scheduler."
        ),
    ] = False,
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Declare a neural net in a file; compile it to JAX and train it.

    Exit status: 0 done, 1 the run failed, 2 bad input, 75 stopped by a signal with a checkpoint saved.
    """
    set_plugins(plugins or ())
    set_trust(trust)
    with command():
        for plugin in plugins or ():
            _load_plugin(plugin)


def _load_plugin(plugin: str) -> None:
    if plugin.endswith(".py"):
        spec = importlib.util.spec_from_file_location(f"singax_plugin_{Path(plugin).stem}", plugin)
        if not (spec and spec.loader and Path(plugin).is_file()):
            raise InputError(f"--plugin {plugin}: there is no such file")
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    elif not all(part.isidentifier() for part in plugin.split(".")):
        raise InputError(f"--plugin {plugin}: it is neither a .py file nor a module's name")
    else:
        try:
            importlib.import_module(plugin)
        except ModuleNotFoundError as error:
            raise InputError(f"--plugin {plugin}: {error}") from None


def main() -> None:
    # Importing JAX makes a great many objects and no garbage; collecting less often starts sooner.
    gc.set_threshold(500_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may not spell every name
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="singax")
