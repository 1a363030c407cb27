"""``singax profile``: show where a training step's time goes."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from singax.base.units import show_count
from singax.cli.options import AsJson, JobSource, reads_job
from singax.cli.output import command, print_table

if TYPE_CHECKING:
    from singax.profiling.profile import Profile


@reads_job
def profile(
    source: JobSource,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a .json, or the layers as a .csv.")
    ] = None,
    seconds: Annotated[float, Option(min=0, max=3600, help="How long to measure.")] = 3.0,
    as_json: AsJson = False,
) -> None:
    """Show each layer's time, FLOPs and share of the peak, forward and backward."""
    with command(as_json) as result:
        from singax.profiling.profile import profile, profile_writer
        from singax.runs.outputs import check_safe_output

        write = profile_writer(output) if output else None
        job = source.load()
        if output:
            check_safe_output(output, [job])
        found = profile(job, seconds)
        result.update(asdict(found))
        _print_profile(found)
        if write:
            write(found)
            print(f"wrote {output}")


def _print_profile(found: "Profile") -> None:
    rows = [
        [
            *(layer.name, layer.type, layer.kernel),
            *_cells(layer.forward_ms, layer.forward_flops, layer.forward_share),
            *_cells(layer.backward_ms, layer.backward_flops, layer.backward_share),
        ]
        for layer in found.layers
    ]
    passes = [h for name in ("forward", "backward") for h in (f"{name} ms", "FLOPs", "of peak")]
    print_table(["layer", "type", "kernel", *passes], rows, range(3, 9))
    step_ms, flops, share = _cells(found.step_ms, found.step_flops, found.step_share)
    print(f"\nsum: {found.sum_ms:.3f} ms, with {found.update_ms:.3f} ms for the updater")
    work = f", {flops} FLOPs, {share} of peak" if share else ""
    print(f"whole step of {found.batch_size} rows on one device: {step_ms} ms{work}")
    print(f"peak: {show_count(found.peak_flops)}FLOP/s, a float32 matrix product on {found.device}")
    print(
        "FLOPs are those of plain products and convolutions; Winograd needs fewer, and can pass 100%"
    )


def _cells(ms: float, flops: int, share: float | None) -> tuple[str, str, str]:
    return f"{ms:.3f}", show_count(flops) if flops else "", f"{share:.0%}" if share else ""
