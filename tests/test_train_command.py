"""`megarl train`, as users run it."""

import json
import subprocess
import sys
import zipfile
from itertools import batched
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from megarl.config.reader import read_config
from megarl.errors import UserError
from megarl.runtime.run_folder import RunFolder
from tests import tiny

ROOT = Path(__file__).parents[1]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
METRICS = {"step", "reward/mean", "loss", "grad_norm", "tokens/total", "tokens/computed", "time/step"}
METRICS |= {"time/generate", "time/grade", "time/train", "time/sync", "mismatch/logprob_abs_mean"}
ROLLOUT_FIELDS = {"task", "group", "prompt_ids", "completion_ids", "logprobs", "versions", "finish_reason"}


def megarl(*arguments, launcher=()):
    command = [sys.executable, *launcher, "-m", "megarl", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def config(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    rows = [{"prompt": prompt, "test_list": ["assert f() == 1"]} for prompt in ("a bad", "cafe", "egg")]
    data = str(tiny.write_rows(folder / "rows.jsonl", rows))
    settings = {
        "model": {"path": str(models / "llama"), "dtype": "float32"},
        "data": {"train": data, "eval": data},
        "rewards": [
            {"type": "code"},
            {"type": "python", "function": f"{ROOT}/tests/users_parts.py:share_of_a"},
        ],
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 8},
        "optimizer": {"lr": 1e-3},
        "run": {"steps": 3, "dump_rollouts": True},
    }
    (folder / "tiny.yaml").write_text(yaml.safe_dump(settings))
    return folder / "tiny.yaml"


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    """A run at PP 2, for which megarl starts torchrun."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    arguments = ["train", config, "parallel.pipeline=2", f"run.dir={folder}"]
    result = megarl(*arguments)
    assert result.returncode == 0, result.stderr
    return folder, arguments, result


def test_the_terminal_shows_progress_and_nothing_else(finished):
    _, _, result = finished
    starts = [line.split()[0] for line in result.stdout.splitlines()]
    assert starts == [
        "Data:",
        "Data:",
        "Sandbox:",
        "Model:",
        "Kernels:",
        "Held-out",
        *["step"] * 3,
        "Held-out",
        "The",
    ]
    assert "sampled by vllm" in result.stdout and "0:00:00 left" in result.stdout
    assert result.stderr == ""


def test_the_run_folder(finished, config):
    folder, arguments, _ = finished
    assert read_config(str(folder / "config.yaml")) == read_config(str(config), arguments[2:])
    assert [line["step"] for line in lines(folder / "eval.jsonl")] == [0, 3]
    metrics = lines(folder / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3]
    for line in metrics:
        rollouts = lines(folder / "rollouts" / f"step-{line['step']:06d}.jsonl")
        assert set(line) >= METRICS
        assert len(rollouts) == 16 and set(rollouts[0]) >= ROLLOUT_FIELDS | {"text", "reward"}
        assert line["reward/mean"] == pytest.approx(sum(rollout["reward"] for rollout in rollouts) / 16)
        assert line["tokens/total"] == sum(len(r["prompt_ids"] + r["completion_ids"]) for r in rollouts)


def test_a_step_tells_how_it_used_the_machine(finished):
    for line in lines(finished[0] / "metrics.jsonl"):
        rollouts = lines(finished[0] / "rollouts" / f"step-{line['step']:06d}.jsonl")
        logprobs = [logprob for rollout in rollouts for logprob in rollout["logprobs"]]
        assert line["entropy"] == pytest.approx(-sum(logprobs) / len(logprobs))
        assert line["throughput/generated_per_second"] == len(logprobs) / line["time/generate"]
        assert line["throughput/tokens_per_second"] == line["tokens/total"] / line["time/step"]
        assert 0 < line["throughput/mfu"] < 1 and 0.1 < line["memory/peak_gb"] < 10
        assert line["clip_rate"] == 0 and {"cache/sandbox_hits", "cache/prefix_hit_rate"} <= set(line)


def test_each_step_leaves_a_sample_group(finished):
    samples = lines(finished[0] / "samples.jsonl")
    assert [sample["step"] for sample in samples] == [1, 2, 3]
    for sample in samples:
        rollouts = lines(finished[0] / "rollouts" / f"step-{sample['step']:06d}.jsonl")
        groups = [[(each["text"], each["reward"]) for each in group] for group in batched(rollouts, 4)]
        first_mixed = next(group for group in groups if len({reward for _, reward in group}) > 1)
        assert [(each["text"], each["reward"]) for each in sample["rollouts"]] == first_mixed
        assert sample["prompt"] == ("a bad", "cafe", "egg")[sample["task"]]


def test_the_final_model_is_trained_and_loads(finished, models):
    final = finished[0] / "final"
    before, after = (load_file(folder / "model.safetensors") for folder in (models / "llama", final))
    assert all(0 < (after[name] - before[name]).abs().max() < 4e-3 for name in before)
    assert AutoModelForCausalLM.from_pretrained(final).dtype == torch.float32
    assert AutoTokenizer.from_pretrained(final).chat_template


def test_under_torchrun_at_another_layout_the_run_is_the_same(finished, config, tmp_path):
    result = megarl("train", config, "rollout.tensor_parallel=2", f"run.dir={tmp_path}", launcher=TORCHRUN)
    assert result.returncode == 0, result.stderr
    assert "data 2" in result.stdout
    for ours, theirs in zip(
        lines(tmp_path / "metrics.jsonl"), lines(finished[0] / "metrics.jsonl"), strict=True
    ):
        for name in ("reward/mean", "tokens/total", "grad_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4)


@pytest.mark.slow
def test_one_process_starts_from_a_megatron_checkpoint_and_keeps_an_earlier_attempt(config, models, tmp_path):
    assert megarl("convert", "to-megatron", models / "llama", tmp_path / "start").returncode == 0
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    overrides = ["rollout.engine=transformers", "model.dtype=bfloat16", "data.eval=null", "run.steps=1"]
    result = megarl("train", config, f"model.path={tmp_path / 'start'}", *overrides, f"run.dir={tmp_path}")
    assert (result.returncode, result.stderr) == (0, "")
    assert "attempt-1" in result.stdout
    assert lines(tmp_path / "attempt-1" / "metrics.jsonl") == [{"step": 1}]
    assert len(lines(tmp_path / "metrics.jsonl")) == 1
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "final").dtype == torch.bfloat16


def test_a_run_says_when_refills_run_out_and_ends_when_all_tasks_retire(config, tmp_path):
    reward = f"rewards=[{{type: python, function: '{ROOT}/tests/users_parts.py:always_right'}}]"
    overrides = [
        "algorithm={name: scalerl, refill_rounds: 1}",
        "rollout.prompts_per_step=1",
        "data.eval=null",
    ]
    result = megarl("train", config, reward, *overrides, "rollout.engine=transformers", f"run.dir={tmp_path}")
    assert "Still 1 groups short after 1 rounds" in result.stdout
    assert "Every task is solved and retired" in result.stdout
    assert [line["tasks/retired"] for line in lines(tmp_path / "metrics.jsonl")] == [2, 3]
    assert (tmp_path / "final").exists()


def test_a_sustained_mismatch_saves_the_run_and_stops_it(config, tmp_path):
    overrides = ["run.max_mismatch=1e-12", "run.mismatch_steps=2", "rollout.engine=transformers"]
    result = megarl("train", config, *overrides, "data.eval=null", f"run.dir={tmp_path}")
    assert result.returncode == 2 and "Likely causes" in result.stderr and "Step 2 is saved" in result.stderr
    assert [path.name for path in RunFolder(tmp_path).checkpoints()] == ["step-000002"]
    hit_rates = [line["cache/prefix_hit_rate"] for line in lines(tmp_path / "metrics.jsonl")]
    assert len(hit_rates) == 2 and all(3 / 4 <= rate < 1 for rate in hit_rates)  # four samples share a prompt


def test_a_finished_run_is_never_overwritten(finished):
    folder, arguments, _ = finished
    before = (folder / "metrics.jsonl").read_text()
    again, other = megarl(*arguments), megarl(*arguments, "optimizer.lr=1")
    assert again.returncode == 0 and "already finished" in again.stdout
    assert other.returncode == 2 and "another config" in other.stderr
    assert (folder / "metrics.jsonl").read_text() == before


def test_two_jobs_cannot_share_a_folder(tmp_path):
    first = RunFolder(tmp_path)
    first.lock()
    with pytest.raises(UserError, match="Another job"):
        RunFolder(tmp_path).lock()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["run.stps=1"], "Unknown config key run.stps. Did you mean run.steps?"),
        (["data.train=absent"], "Cannot read the data file absent: No such file or directory."),
        (["parallel.data=2", "data.train=*.absent"], "No file matches *.absent."),  # which both ranks find
    ],
)
def test_a_mistake_is_one_message_and_status_2(config, tmp_path, overrides, message):
    result = megarl("train", config, *overrides, f"run.dir={tmp_path}")
    assert (result.returncode, result.stderr) == (2, f"Error: {message}\n")


def test_a_run_never_writes_over_its_data(config, tmp_path):
    data = tiny.write_rows(tmp_path / "eval.jsonl", [{"prompt": "a"}])
    with pytest.raises(UserError, match="write over its own data"):
        RunFolder(tmp_path).begin(read_config(str(config), [f"data.eval={data}"]))
    assert lines(data) == [{"prompt": "a"}]


def test_the_wheel_holds_the_packaged_configs(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {f"megarl/configs/{path.name}" for path in (ROOT / "configs").iterdir()} <= names
