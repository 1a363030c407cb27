"""The commands that use a trained model: ``eval``, ``predict``, ``export`` and ``generate``."""

import itertools
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from singax.base.errors import InputError
from singax.cli.options import AsJson, Checkpoint, Overrides, RunArgument, Sheet, TextEncoding
from singax.cli.output import command, print_calibration, print_results, print_task_metrics

if TYPE_CHECKING:
    from singax.data.readers.tables.xlsx import Worksheet
    from singax.inference import Run

Layers = Annotated[
    list[str] | None, Option("--layer", metavar="NAME", help="Give this layer's output. Repeats.")
]


def _load(
    folder: str, checkpoint: Any, overrides: list[str] | None, result: dict[str, Any]
) -> "Run":
    """Load a model, print which checkpoint it is, and add that to the command's JSON ``result``."""
    from singax.api import load

    which = int(checkpoint) if checkpoint and checkpoint.isdecimal() else checkpoint
    run = load(folder, checkpoint=which, overrides=overrides or ())
    result.update(step=run.step, checkpoint=run.checkpoint)
    if run.checkpoint != "converted":
        print(f"using the {run.checkpoint} checkpoint of {folder}, step {run.step}")
    return run


def _in_sheet(data: Path | None, sheet: str | None) -> "Path | Worksheet | None":
    """The path of some data, which carries the name of its sheet if ``--sheet`` gives one."""
    if sheet is None:
        return data
    from singax.data.readers.tables.xlsx import Worksheet

    if data is None:
        raise InputError("--sheet is that of --data, which is not given")
    return Worksheet(data, sheet)


def evaluate(
    folder: RunArgument,
    data: Annotated[
        Path | None, Option(metavar="FILE_OR_FOLDER", help="Other labelled data to evaluate on.")
    ] = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="train, validation or the name of a test set.")
    ] = None,
    sheet: Sheet = None,
    encoding: TextEncoding = None,
    checkpoint: Checkpoint = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's results on its test data, or on other data."""
    with command(as_json) as result:
        from singax.inference.evaluation import evaluate_fully

        model = _load(folder, checkpoint, overrides, result).saved_model
        result.update(evaluate_fully(model, _in_sheet(data, sheet), split, encoding))
        print_results(model.job, result["metrics"], result["baselines"])
        print_task_metrics(result["task_metrics"])
        if stated := model.stated_calibration:
            result["calibration"] = stated
            print_calibration(stated)
            print("The net's own results, at the top, use neither calibration nor a threshold.")


def predict(
    folder: RunArgument,
    data: Annotated[Path, Argument(metavar="INPUT", help="A table, arrays, an image or a folder.")],
    output: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="A .csv or .parquet with the class and probabilities, or the value; or an .npz by "
            "layer name. For a segmentation, a folder for PNG masks.",
        ),
    ],
    rejects: Annotated[
        Path | None,
        Option(metavar="FILE", help="Set bad rows aside in this .csv, and predict the others."),
    ] = None,
    layers: Layers = None,
    sheet: Sheet = None,
    encoding: TextEncoding = None,
    checkpoint: Checkpoint = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Write one row of predictions for each input row."""
    with command(as_json) as result:
        from singax.inference.output import predict_to_file
        from singax.processes.signals import unwinding_on_sigterm

        model = _load(folder, checkpoint, overrides, result).saved_model
        with unwinding_on_sigterm():
            rows, rejected = predict_to_file(
                model, _in_sheet(data, sheet), output, layers, encoding, rejects
            )
        result.update(rows=rows, output=str(output))
        print(f"wrote {rows:,} {'row' if rows == 1 else 'rows'} to {output}")
        if rejects:
            result.update(rejected=rejected, rejects=str(rejects))
            print(f"wrote {rejected:,} bad {'row' if rejected == 1 else 'rows'} to {rejects}")


def export(
    folder: RunArgument,
    output: Annotated[
        Path, Option(metavar="FILE", help="A .onnx, .stablehlo, .safetensors or .caffemodel file.")
    ],
    format: Annotated[
        str | None,
        Option(
            metavar="NAME", help="transformers: write the output as a folder for from_pretrained."
        ),
    ] = None,
    layers: Layers = None,
    float64: Annotated[
        bool, Option("--float64", help="Take tables and give their labels as float64, not float32.")
    ] = False,
    checkpoint: Checkpoint = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Write a model, or its weights, for other programs."""
    with command(as_json) as result:
        run = _load(folder, checkpoint, overrides, result)
        files = run.export(output, layers, float64=float64, format=format)
        result.update(output=str(output), files=list(map(str, files)))
        for file in files:
            print(f"wrote {file}")


def generate(
    folder: RunArgument,
    prompt: Annotated[
        str,
        Option(metavar="TEXT", help="The text to continue; token ids if there is no tokenizer."),
    ] = "",
    length: Annotated[int, Option(min=0, help="The most tokens to add.")] = 200,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest each time.")] = 1.0,
    top_k: Annotated[
        int | None, Option(min=1, help="Draw from this many of the likeliest.")
    ] = None,
    top_p: Annotated[
        float | None,
        Option(min=0, max=1, help="Draw from the likeliest that add up to this probability."),
    ] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    chat: Annotated[
        bool | None,
        Option(help="Answer the prompt as a chat message; the default after training on messages."),
    ] = None,
    checkpoint: Checkpoint = None,
    as_json: AsJson = False,
) -> None:
    """Sample text from a language model."""
    terminal = sys.stdout
    with command(as_json) as result, redirect_stdout(sys.stderr):  # it gets the text alone
        from singax.inference.generation import Generation, Sampler

        sampler = Sampler(temperature, top_k, top_p)
        model = _load(folder, checkpoint, None, result).saved_model
        made = Generation(model, prompt, sampler, length=length, seed=seed, chat=chat)
        for piece in itertools.chain(made.pieces(), "\n"):
            if not as_json:
                print(piece, end="", file=terminal, flush=True)
        made.report()
        for name in ("text", "completion", "prompt_tokens", "tokens", "stop_reason"):
            result[name] = getattr(made, name)
