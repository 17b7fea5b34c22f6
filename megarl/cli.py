"""The command line. Heavy imports wait until a command needs them."""

import sys
import traceback
from typing import Annotated

import typer

from megarl.errors import UserError
from megarl.runtime.placement import is_first_to_fail

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ConfigName = Annotated[
    str,
    typer.Argument(metavar="CONFIG", help="A YAML file, or the name of a packaged one such as quickstart."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the file's, such as run.steps=10."),
]
SandboxOverrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings such as sandbox.runtime=apptainer."),
]


@app.callback()
def megarl() -> None:
    """Reinforcement learning for language models on HPC clusters."""


@app.command()
def train(config: ConfigName, overrides: Overrides = None) -> None:
    """Train a model. Starts torchrun itself when the layout needs several processes."""
    from megarl.commands.train import run_training

    raise typer.Exit(run_training(config, overrides or []))


@app.command("eval")
def evaluate(config: ConfigName, overrides: Overrides = None) -> None:
    """Report pass@k and best-of-N of model.path on data.eval, and save the samples. Needs no trainer."""
    from megarl.commands.evaluate import run_evaluation

    raise typer.Exit(run_evaluation(config, overrides or []))


@app.command()
def check(config: ConfigName, overrides: Overrides = None) -> None:
    """Find what would fail, and estimate the memory, before an allocation is spent. Needs no GPU."""
    from megarl.commands.check import run_check

    run_check(config, overrides or [])


@app.command()
def submit(
    config: ConfigName,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the batch script.")] = False,
) -> None:
    """Submit a SLURM job that requeues itself until the run is done."""
    from megarl.commands.submit import run_submission

    run_submission(config, overrides or [], dry_run)


@app.command()
def grade(
    data: Annotated[str, typer.Argument(metavar="DATA", help="Rows with tests.")],
    overrides: SandboxOverrides = None,
    completions: Annotated[
        str | None,
        typer.Option(metavar="FILE", help='JSON Lines of {"index": row number from 0, "completion": text}.'),
    ] = None,
    reference: Annotated[
        bool, typer.Option("--reference", help="Grade the data set's own solutions.")
    ] = False,
) -> None:
    """Grade code in the sandbox, and print one JSON line for each completion."""
    from megarl.commands.grade import run_grading

    if reference == (completions is not None):
        raise UserError("Give either --completions FILE or --reference.")
    run_grading(data, completions, overrides or [])


@app.command()
def image(
    overrides: SandboxOverrides = None,
    base: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="Build on this instead of python:3.15-slim.")
    ] = None,
    pull: Annotated[str | None, typer.Option(metavar="IMAGE", help="Take this image as it is.")] = None,
) -> None:
    """Build or pull the sandbox's image, and try it. Run this on a login node."""
    from megarl.commands.image import run_image

    if base and pull:
        raise UserError("Give either --base or --pull.")
    run_image(base, pull, overrides or [])


@app.command()
def report(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run's folder. It may still be going.")],
    output: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write this instead of RUN_DIR/report.html.")
    ] = None,
) -> None:
    """Write a run's curves, timings, verdicts and samples to one HTML file that needs no network."""
    from megarl.commands.report import write_report

    print(write_report(run_dir, output))


convert = typer.Typer(no_args_is_help=True, help="Convert between Hugging Face and Megatron formats.")
app.add_typer(convert, name="convert")

Source = Annotated[str, typer.Argument(metavar="SRC", help="A model's folder, or its name on Hugging Face.")]
Destination = Annotated[str, typer.Argument(metavar="DST", help="A new or empty folder.")]
ConvertOverrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings such as model.dtype=bfloat16."),
]


@convert.command()
def to_megatron(source: Source, destination: Destination, overrides: ConvertOverrides = None) -> None:
    """Write a Megatron distributed checkpoint, which loads at any layout."""
    from megarl.commands.convert import run_conversion

    run_conversion("megatron", source, destination, overrides or [])


@convert.command()
def to_hf(source: Source, destination: Destination, overrides: ConvertOverrides = None) -> None:
    """Write a Hugging Face model from a checkpoint of any layout."""
    from megarl.commands.convert import run_conversion

    run_conversion("hf", source, destination, overrides or [])


def main() -> None:
    try:
        app(prog_name="megarl")
    except UserError as error:
        if is_first_to_fail():
            print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception:
        if is_first_to_fail():
            traceback.print_exc()
        sys.exit(1)
