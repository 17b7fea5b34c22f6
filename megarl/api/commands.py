"""A function for each command. Each runs that very command, in a process of its own."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from megarl.api.child import run_command
from megarl.api.rows import Rows, file_of
from megarl.api.settings import Source, resolve_config
from megarl.commands.evaluate import without_trainer
from megarl.config.schema import Config
from megarl.errors import UserError
from megarl.runtime.run_folder import RunFolder, config_text

type File = str | PathLike[str]


@dataclass(frozen=True)
class Run:
    dir: Path
    model: Path | None  # None if the job's time ran out first
    metrics: list[dict[str, Any]] = field(repr=False)
    evaluations: list[dict[str, Any]] = field(repr=False)


def train(config: Source = None, *overrides: str, **sections: Any) -> Run:
    """`megarl train`. `config` is a YAML file, a packaged config's name or a dict. Keyword arguments are
    merged into its sections, and `key=value` overrides come last. The same call again resumes the run."""
    resolved = resolve_config(config, overrides, sections)
    _run_with(resolved, "train")
    folder = RunFolder(resolved.run.dir.absolute())
    model = folder.final if folder.final.exists() else None
    return Run(folder.path, model, folder.read("metrics.jsonl"), folder.read("eval.jsonl"))


def evaluate(config: Source = None, *overrides: str, **sections: Any) -> dict[str, float | None]:
    """`megarl eval`, with the arguments of `train`. Returns the figures, such as `pass@1`."""
    resolved = resolve_config(config, overrides, sections, needs="eval")
    _run_with(resolved, "eval")
    # Evaluations of other checkpoints may be writing to the same run folder.
    text, written = config_text(without_trainer(resolved)), resolved.run.dir.glob("eval-*/metrics.json")
    own = [path for path in written if path.with_name("config.yaml").read_text() == text]
    figures: dict[str, float | None] = json.loads(max(own, key=lambda path: path.stat().st_mtime).read_text())
    return figures


def check(config: Source = None, *overrides: str, **sections: Any) -> None:
    """`megarl check`, with the arguments of `train`. Raises UserError with all that would fail."""
    _run_with(resolve_config(config, overrides, sections), "check")


def submit(config: Source = None, *overrides: str, dry_run: bool = False, **sections: Any) -> str:
    """`megarl submit`, with the arguments of `train`. Returns what it says, or with `dry_run` the script."""
    flags = ["--dry-run"] if dry_run else []
    return _run_with(resolve_config(config, overrides, sections), "submit", flags, capture=True)


def grade(data: File | Rows, completions: File | Rows | None = None, *overrides: str) -> list[dict[str, Any]]:
    """`megarl grade`. A completion is {"index": row number, "completion": text}, and None stands for the
    rows' own solutions. Returns `index`, `reward`, `status` and `detail` for each."""
    with _scratch() as folder:
        which = "--reference"
        if completions is not None:
            which = f"--completions={file_of(completions, folder, 'completions')}"
        lines = run_command(["grade", which, "--", file_of(data, folder, "data"), *overrides], capture=True)
    return list(map(json.loads, lines.splitlines()))


def convert(source: File, destination: File, *overrides: str, to: Literal["megatron", "hf"]) -> Path:
    """`megarl convert`. Returns the destination."""
    if to not in ("megatron", "hf"):
        raise UserError(f"`to` cannot be {to!r}. Use 'megatron' or 'hf'.")
    run_command(["convert", f"to-{to}", "--", fspath(source), fspath(destination), *overrides])
    return Path(destination).expanduser()


def report(run: Run | File, output: File | None = None) -> Path:
    """`megarl report`. Returns the page's path."""
    flags = [f"--output={fspath(output)}"] if output else []
    folder = fspath(run.dir if isinstance(run, Run) else run)
    return Path(run_command(["report", *flags, "--", folder], capture=True).removesuffix("\n"))


def _run_with(config: Config, command: str, flags: Sequence[str] = (), capture: bool = False) -> str:
    with _scratch() as folder:
        (path := folder / "config.yaml").write_text(config_text(config))
        return run_command([command, str(path), *flags], capture)


@contextmanager
def _scratch() -> Iterator[Path]:
    with TemporaryDirectory(prefix="megarl-") as folder:
        yield Path(folder)
