"""Fills the template from a run folder, which it only reads."""

import re
from base64 import b64encode
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader

from megarl.errors import UserError
from megarl.runtime.run_folder import RunFolder
from megarl.tracking.parameters import public_config
from megarl.tracking.report import figures
from megarl.tracking.report.log import Log
from megarl.tracking.report.samples import read_samples
from megarl.tracking.report.scales import duration, number

_ASSETS = Path(__file__).with_name("assets")
# Control characters, marks that would reorder the text around them, and lone surrogates.
_UNPRINTABLE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def render_page(path: Path) -> str:
    """The page is ASCII, so that no locale matters."""
    folder = RunFolder(path)
    config = _read_config(path / "config.yaml")
    training, held_out = (_read_log(folder, name) for name in ("metrics.jsonl", "eval.jsonl"))
    of_training, of_held_out = figures.Charter(training), figures.Charter(held_out)
    curves = of_training.curves(figures.TRAINING)
    curves[1:1] = of_held_out.curves(figures.HELD_OUT)
    page = (
        _environment()
        .get_template("page.html")
        .render(
            name=path.resolve().name,
            now=datetime.now(UTC),
            config=config,
            step=max(training.steps, default=0),
            is_finished=folder.final.exists(),
            is_thinned=len(training.spans) < len(training.steps),
            headlines=list(figures.headlines(training, held_out)),
            curves=curves,
            time=of_training.time(),
            evaluation_seconds=sum(held_out.values("time/step")),
            speed=of_training.curves(figures.SPEED),
            verdicts=list(of_training.verdicts()),
            others=[
                (title, charter.others(), charter.unshown)
                for title, charter in (("training", of_training), ("held-out", of_held_out))
            ],
            groups=read_samples(path / "samples.jsonl"),
            verdict_colours=figures.VERDICT_COLOURS,
            style=(_ASSETS / "style.css").read_text(),
            script=(_ASSETS / "hover.js").read_text(),
        )
    )
    return (
        _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], page)
        .encode("ascii", "xmlcharrefreplace")
        .decode()
    )


def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_ASSETS), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "number": number,
        "duration": duration,
        "yaml": lambda value: yaml.safe_dump(value, sort_keys=False, allow_unicode=True),
        "sha256": lambda text: b64encode(sha256(text.encode()).digest()).decode(),
    }
    return environment


def _read_config(path: Path) -> dict[str, Any]:
    """Without the schema, which may have changed since the run."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict) or not all(
        isinstance(config.get(section), dict) for section in ("model", "algorithm", "rollout", "run")
    ):
        raise UserError(f"{path} is not the config that a run writes. Give the folder of a training run.")
    return public_config(config)


def _read_log(folder: RunFolder, name: str) -> Log:
    records = folder.read(name)
    if not all(isinstance(record, dict) and isinstance(record.get("step"), int) for record in records):
        raise UserError(f"{folder.path / name} has a line without a step. Mend or remove it.")
    return Log(sorted(records, key=lambda record: record["step"]))
