"""The ``singax`` program: its table of commands, and the flags that every command takes."""

import functools
import gc
import inspect
import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from singax.base.plugins import given_plugins, set_plugins
from singax.base.trust import is_trusted, set_trust
from singax.base.version import __version__
from singax.cli import convert, draw, jobs, plan, profile, report, runs, sweep, train
from singax.cli.output import Command

Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin",
        metavar="FILE_OR_MODULE",
        help="Run this Python first, so that jobs can name what it registers. Repeats.",
    ),
]
Trust = Annotated[
    bool,
    typer.Option("--trust", help="Let the job file set Slurm's set-up lines or Dask's scheduler."),
]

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


def _with_program_flags(function: Callable[..., None]) -> Callable[..., None]:
    """Let a command take ``--plugin`` and ``--trust`` after its name too."""

    def run(*, plugins: Plugins = None, trust: Trust = False, **given: Any) -> None:
        set_plugins([*given_plugins(), *(plugins or ())])
        set_trust(trust or is_trusted())
        function(**given)

    *flags, _ = inspect.signature(run).parameters.values()
    parameters = [*inspect.signature(function).parameters.values(), *flags]
    functools.update_wrapper(run, function)
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


for name, function in _COMMANDS.items():
    app.command(name, cls=Command)(_with_program_flags(function))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"singax {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    plugins: Plugins = None,
    trust: Trust = False,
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


def main() -> None:
    # Importing JAX makes a great many objects and no garbage; collecting less often starts sooner.
    gc.set_threshold(500_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may not spell every name
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="singax")
