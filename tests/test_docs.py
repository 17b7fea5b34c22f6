"""The manual's examples run, and what it says of keys and defaults is what the schema says."""

import ast
import json
import re
import runpy
import shlex
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import TypeAliasType, get_args, get_origin

import pytest
import typer
import yaml
from pydantic import BaseModel

import megarl
from megarl.api import commands
from megarl.cli import app
from megarl.commands.convert import _Settings as ConvertSettings
from megarl.commands.evaluate import without_trainer
from megarl.commands.grade import GradeSettings
from megarl.config import packaged
from megarl.config.algorithm import AlgorithmConfig
from megarl.config.reader import read_config, read_overrides
from megarl.config.rewards import PythonRewardConfig
from megarl.config.schema import Config, RolloutConfig
from megarl.data.run_data import read_run_data
from megarl.data.tokenizer import Tokenizer
from megarl.pipelines.loading import Pipeline
from megarl.rewards.grader import Grader
from megarl.rewards.signatures import TrainerState, trl_calls
from megarl.rollout.desk import Desk, Station
from megarl.rollout.engine import Sampling
from megarl.runtime.run_folder import config_text
from megarl.user_code import load_function
from tests import tiny
from tests.manual import PAGES, ROOT, anchors, blocks, every_block, prose, shell_lines, spans, table_rows
from tests.test_pipelines import Actor, folder, grader  # noqa: F401
from tests.test_rewards import LOCAL, group_of, rewards

# ruff: noqa: F811

MINIMAL = {"model": {"path": "m"}, "data": {"train": "t.jsonl", "eval": "e.jsonl"}}
FILE_ENDINGS = (".jsonl", ".json", ".yaml", ".safetensors", ".py", ".def", ".sif", ".Containerfile")


def each(examples):
    return pytest.mark.parametrize("example", examples.values(), ids=examples)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("minimal.yaml").write_text(yaml.safe_dump(MINIMAL))


def fields(annotation, prefix="", depth=0):
    """Every dotted key with its field. N stands for a place in a list."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items() if depth < 5 else ():
            yield prefix + name, field
            yield from fields(field.annotation, f"{prefix}{name}.", depth + 1)
    elif isinstance(annotation, TypeAliasType):
        yield from fields(annotation.__value__, prefix, depth)
    else:
        for inner in get_args(annotation):
            yield from fields(inner, prefix + "N." * (get_origin(annotation) is list), depth)


DEFAULTS = defaultdict(list)  # several, where a list's kinds of item share a key
for key, field in fields(Config):
    DEFAULTS[key].append(None if field.is_required() else field.get_default(call_default_factory=True))
for name, value in AlgorithmConfig():  # the default preset fills these in
    DEFAULTS[f"algorithm.{name}"].append(value)


def is_key(key):
    parts = re.sub(r"\.\d+\b", ".N", key).removesuffix(".N").split(".")
    parents = (".".join(parts[:end]) for end in range(1, len(parts)))
    return ".".join(parts) in DEFAULTS or any(DEFAULTS.get(parent) == [{}] for parent in parents)


@each(every_block("yaml"))
def test_a_yaml_example_is_a_valid_config(example):
    tree = yaml.safe_load(example)
    needed = ("model", "path"), ("data", "train")
    lacking = [f"{section}.{key}=x" for section, key in needed if key not in tree.get(section, {})]
    Path("example.yaml").write_text(example)
    read_config("example.yaml", lacking)


@each(every_block("json"))
def test_json_rows_are_tasks(example, models):
    Path("rows.jsonl").write_text(example)
    own = "rewards=[{type: python, function: mine.py}]"
    config = read_config("minimal.yaml", ["data={train: rows.jsonl}", own])
    read_run_data(config, 9999, Tokenizer(models / "llama"), (said := []).append)
    assert said[0].startswith(f"Data: {len(example.splitlines())} tasks") and len(said) == 1


@pytest.mark.parametrize("page", PAGES)
def test_command_lines_parse_and_their_overrides_are_valid(page):
    inline = [span for span in spans(prose(page)) if re.fullmatch(r"megarl \w+ .*(=|\.yaml).*", span)]
    for line in shell_lines(page) + inline:
        if not (match := re.search(r"(?:^|-m )megarl (.*)", line)):
            continue
        # Of a usage line, the first alternative is tried.
        usage = re.sub(r"\((.*?) \| .*?\)|\[(--.*?)\]|\[key=value \.\.\.\]", r"\1\2", match[1])
        words, command = shlex.split(usage, comments=True), typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        given = command.make_context(line, words).params
        overrides = given.get("overrides") or []
        if source := given.get("config"):
            read_config(source if source in packaged.config_names() else "minimal.yaml", overrides)
        else:
            read_overrides(ConvertSettings if "source" in given else GradeSettings, overrides)


@pytest.mark.parametrize("page", PAGES)
def test_links_and_named_files_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"
    named = re.findall(r"(?<![\w/.-])(?:megarl|tests|tools|launch|containers)/[\w./-]*[\w/]", prose(page))
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_links_to_every_page():
    assert [page for page in PAGES if page != "README.md" and f"docs/{page}" not in prose("README.md")] == []


@pytest.mark.parametrize("page", PAGES)
def test_no_key_is_named_that_the_schema_lacks(page):
    text = prose(page)
    if page == "moving.md":  # whose other columns hold other programs' keys
        text = " ".join(row.get("megarl", "") for row in table_rows(page))
    key = rf"(?<![\w./-])(?:{'|'.join(Config.model_fields)})(?:\.\w+)+(?![\w(])"
    named = {name for span in spans(text) for name in re.findall(key, span)}
    named -= {"optimizer.state.param"}  # a tensor in a checkpoint
    assert [name for name in named if not (is_key(name) or name.endswith(FILE_ENDINGS))] == []


def test_the_manual_describes_every_key():
    manual = "".join(path.read_text() for path in PAGES.values())
    leaves = [key for key in DEFAULTS if not any(other.startswith(f"{key}.") for other in DEFAULTS)]
    assert [
        key for key in leaves if f"`{key}`" not in manual and f"`{key.split('.')[-1]}`" not in manual
    ] == []


@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"conversion.md"}))  # which has defaults of its own
def test_stated_defaults_are_the_schemas(page):
    for row in (row for row in table_rows(page) if "Default" in row):
        heading, cell = next(iter(row.items()))
        names, stated = spans(cell), row["Default"].split(", ")
        for name, text in zip(
            names, stated if len(stated) == len(names) else stated * len(names), strict=False
        ):
            key = "".join(spans(heading)) + name
            keys = [key] if key in DEFAULTS else [each for each in DEFAULTS if each.endswith(f".{key}")]
            assert keys, key
            defaults = [default for each in keys for default in DEFAULTS[each]]
            is_literal = re.fullmatch(r"`[^`A-Z]*`|[\d.,e-]+|true|false|", text) and not is_key_name(text)
            if is_literal and not any(isinstance(default, BaseModel) for default in defaults):
                assert any(says(text.strip("`"), default) for default in defaults), (key, text, defaults)


def is_key_name(text):
    """As where one key's default is another key."""
    return any(f".{key}".endswith(f".{text.strip('`')}") for key in DEFAULTS)


def says(text, default):
    if not text:
        return not default
    if isinstance(default, int | float) and not isinstance(default, bool):
        return float(text.replace(",", "")) == default
    return yaml.safe_load(text) == default or text == str(default)


def definitions(example):
    """The names of its functions, if it does nothing but define them."""
    body = [node for node in ast.parse(example).body if not isinstance(node, ast.Import | ast.ImportFrom)]
    return [node.name for node in body] if all(hasattr(node, "name") for node in body) else []


SCRIPTS = {name: body for name, body in every_block("python").items() if not definitions(body)}


@each({name: body for name, body in SCRIPTS.items() if not name.startswith("conversion.md")})
def test_a_script_runs(example, monkeypatch):
    """Its config and rewards are real. The child that would train is left to test_api.py."""

    def run_with(config, command):
        prompt = json.loads(Path(config.data.files[0]).read_text().splitlines()[0])["prompt"]
        (call,) = trl_calls(group_of("a", prompt=prompt, answer="a"), TrainerState())
        for reward in config.rewards:
            assert len(load_function(reward.function)(**call.arguments)) == 1
        (config.run.dir / "final").mkdir(parents=True, exist_ok=True)
        (output := config.run.dir / "eval-1").mkdir(exist_ok=True)
        (output / "config.yaml").write_text(config_text(without_trainer(config)))
        (output / "metrics.json").write_text('{"reward/mean": 0}')

    monkeypatch.setattr(commands, "_run_with", run_with)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path.cwd() / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    tiny.write_rows("tasks.jsonl", [{"prompt": [{"role": "user", "content": "a"}], "answer": "a"}])
    Path("script.py").write_text(example)
    runpy.run_path("script.py", run_name="__main__")


def test_the_megatron_snippet_is_what_the_conversion_tests_run():
    (snippet,) = blocks("conversion.md", "python")
    assert snippet.partition('"')[0] in (ROOT / "tests" / "convert_ranks.py").read_text()


def test_the_reward_functions_give_what_they_say():
    Path("mine.py").write_text("\n".join(blocks("rewards.md", "python")))
    configs = [PythonRewardConfig(function=name) for name in ("mine.py", "mine.py:brevity")]
    group = group_of(" 4", "5", answer="4")
    group.rollouts[0].versions = [1, 1]
    with closing(Grader(configs, LOCAL, 1, steps=2)) as grader:
        assert rewards(grader, group) == [0.99, -1.01]
    assert group.rollouts[0].extras == {"compute_score/acc": 1, "brevity/longest": 2}


def test_the_checker_takes_any_divisor():
    Path("checker.py").write_text(blocks("sandbox.md", "python")[0])
    rows = [{"question": "A divisor.", "input_output": {"inputs": ["6"], "outputs": ["2"]}}]
    completions = [{"index": 0, "completion": f"print({number})"} for number in (3, 4)]
    overrides = "sandbox.runtime=local", "sandbox.checker=checker.py:any_divisor"
    assert [line["reward"] for line in megarl.grade(rows, completions, *overrides)] == [1, 0]


def test_the_pipeline_asks_again_in_two_branches(folder, grader):
    Path("second_thoughts.py").write_text(blocks("rollouts.md", "python")[0])
    pipeline = Pipeline(RolloutConfig(**yaml.safe_load(blocks("rollouts.md", "yaml")[0])["rollout"]))
    tokenizer = Tokenizer(folder, pipeline.tools)
    station = Station(Actor(tokenizer, ["first", "yes", "no"]), tokenizer, pipeline, grader)
    desk = Desk(station, Sampling(1, 1, None, 200), 1, 1)
    desk.start(group_of(prompt=[{"role": "user", "content": "p"}]).draw, {})
    desk.advance(None)
    assert {rollout.text for rollout in desk.hand_in([0])[0]().rollouts} == {"yes", "no"}


def test_every_function_in_the_manual_is_tried():
    """Those of own-parts.md by test_algorithms.py. A new one needs a test here."""
    named = {name for body in every_block("python").values() for name in definitions(body)}
    own_parts = {name for body in blocks("own-parts.md", "python") for name in definitions(body)}
    assert named - own_parts == {"compute_score", "brevity", "any_divisor", "reconsider"}
