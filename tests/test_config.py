import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import yaml

from megarl.config import packaged
from megarl.config.algorithm import PRESETS
from megarl.config.reader import read_config
from megarl.errors import UserError

MINIMAL = "model: {path: m}\ndata: {train: t.jsonl}\n"


@pytest.fixture
def read(tmp_path):
    def read(text=MINIMAL, *overrides, encoding="utf-8"):
        (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
        return read_config(str(tmp_path / "mine.yaml"), overrides)

    return read


def test_only_the_model_and_the_data_are_needed(read):
    config = read()
    assert (config.model.dtype, config.optimizer.lr, config.run.dir) == ("bfloat16", 1e-6, Path("runs/mine"))


def test_overrides_replace_the_files_values(read):
    config = read(
        MINIMAL + "rewards: [{type: code}]\nparallel: {data: 2}",
        "rollout.ignore_eos=true",
        "optimizer.lr=3e-5",
        "parallel.data=null",
        "rewards.0.weight=2",
        "run.dir=a=b: #c",
    )
    assert config.rollout.ignore_eos
    assert (config.optimizer.lr, config.parallel.data, config.rewards[0].weight) == (3e-5, None, 2)
    assert config.run.dir == Path("a=b: #c")


def test_the_schema_and_not_yaml_decides_what_a_value_is(read):
    config = read(MINIMAL + "optimizer: {lr: 1e-6}\nrun: {dir: 2027-01-02, steps: 010}\nrollout:\n")
    assert (config.optimizer.lr, config.run.dir, config.run.steps) == (1e-6, Path("2027-01-02"), 10)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    assert read(MINIMAL.replace("\n", "\r\n"), encoding=encoding) == read()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.temprature=1", "Unknown config key rollout.temprature. Did you mean rollout.temperature?"),
        ("optimiser.lr=1", "Unknown config key optimiser.lr. Did you mean optimizer.lr?"),
        ("lr=1", "Did you mean optimizer.lr?"),
        ("run.max_new_tokens=1", "Did you mean rollout.max_new_tokens?"),
        (
            "rewards=[{type: code}, {type: code, wieght: 1}]",
            "rewards.1.wieght. Did you mean rewards.1.weight?",
        ),
        ("rewards=[{type: python}]", "The config needs rewards.0.function"),
        ("rewards=[{type: cod}]", "rewards.0.type cannot be 'cod'. Use 'code', "),
        ("rewards.0.weight=1", "no such section or list item"),
        ("run.steps=many", "run.steps cannot be 'many'"),
        ("optimizer.lr=nan", "optimizer.lr cannot be 'nan'"),
        ("rollout.temperature=0", "rollout.temperature cannot be '0'"),
        ("rollout.samples_per_prompt=1", "rollout.samples_per_prompt must be at least 2"),
        ("algorithm.name=grop", "the presets are grpo, dr_grpo"),
        ("algorithm.advantage=mean", "or file.py:function"),
        ("algorithm.kl_target=1", "kl_coef cannot be 0"),
        ("algorithm.advantage=gae", "set value_coef"),
        ("algorithm.policy_coef=0", "nothing would be trained"),
        ("algorithm.refill_rounds=3", "nothing is filtered"),
        ("algorithm.keep_best=9", "a prompt has only 8 samples"),
        ("algorithm.updates_per_step=9", "9 mini-batches of whole groups"),
        ("algorithm={epochs: 2, updates_per_step: 3}", "epochs must divide it"),
        ("algorithm.weights=[{metric: value_error}]", "needs a value head"),
        ("algorithm.weights=[{form: log}]", "algorithm.weights.0: a weight needs either a metric"),
        ("algorithm.filters=[{type: any, of: [{type: top, metric: kl, percent: 5}]}]", "needs a reference"),
        ("algorithm.filters=[{type: range, metric: length, min: 5, max: 4}]", "nothing would pass"),
        ("algorithm.filters=[{type: any, of: [{type: range, metric: length, mn: 1}]}]", "of.0.min?"),
        ("algorithm={name: cispo, clip_high: 4}", "Its bound is ratio_cap"),
        ("algorithm.gamma=0.9", "gamma discounts only"),
        ("algorithm={policy_coef: 0, terms: [{function: f, weight: 0}]}", "nothing would be trained"),
        ("algorithm.weights=[{metric: length, min: 9, max: 2}]", "max must be above min"),
        ("algorithm.sampler_correction=none", "write null"),
        ("parallel.interleave=2", "needs a pipeline of 2 or more"),
        ("parallel.layers_per_stage=[1, 2]", "needs 1 numbers"),
        ("run=5", "run is a section"),
        ("model.path.x=1", "Cannot set model.path.x"),
        ("run.steps", "Write it as key=value"),
    ],
)
def test_a_bad_override_is_explained(read, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(MINIMAL, override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "The config needs model.path"),
        ("- a", "must hold sections"),
        ("model: {path: m", "Cannot read the config"),
        (MINIMAL + "model: {path: other}", "model is set twice"),
    ],
)
def test_a_bad_file_is_explained(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


@pytest.mark.parametrize("name", PRESETS)
def test_only_presets_without_a_group_baseline_take_one_sample(read, name):
    overrides = f"algorithm.name={name}", "rollout.samples_per_prompt=1"
    with nullcontext() if name in ("reinforce_pp", "ppo") else pytest.raises(UserError, match="at least 2"):
        assert read(MINIMAL, *overrides).algorithm.name == name


def test_a_saved_config_keeps_overrides_and_can_change_its_preset(read):
    config = read(
        MINIMAL, "algorithm={name: dapo, clip_high: 0.3, filters: [{type: truncated}]}", "run.dir=~/x"
    )
    saved = yaml.safe_dump(config.model_dump(mode="json"))
    assert read(saved) == config and config.run.dir == Path.home() / "x"
    changed = read(saved, "algorithm.name=rloo").algorithm
    assert (changed.advantage, changed.drop_flat, changed.clip_high) == ("leave_one_out", False, 0.3)


def test_a_missing_file_lists_the_packaged_configs():
    with pytest.raises(UserError, match="quickstart"):
        read_config("quikstart")


@pytest.mark.parametrize("name", packaged.config_names())
def test_packaged_configs_are_valid(name):
    assert read_config(name).run.dir == Path("runs") / name
