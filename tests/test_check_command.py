"""`megarl check`."""

import shutil
from pathlib import Path

import pytest
import yaml

from megarl.commands.check import run_check
from megarl.errors import UserError
from tests import tiny

ROWS = [{"prompt": prompt, "test_list": ["assert f() == 1"]} for prompt in ("a bad", "cafe", "egg")]


@pytest.fixture
def check(models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows("rows.jsonl", ROWS)
    settings = {"model": {"path": str(models / "llama")}, "data": {"train": "rows.jsonl"}}
    Path("run.yaml").write_text(yaml.safe_dump(settings | {"rewards": [{"type": "format"}]}))

    def run(*overrides):
        run_check("run.yaml", overrides)
        return capsys.readouterr().out

    return run


def test_a_sound_run_is_described_and_nothing_is_written(check):
    report = check("rewards=null", "sandbox.nodes=cpu01", "sandbox.runtime=local", "parallel.tensor=2")
    assert [line.split()[0].rstrip(":") for line in report.splitlines()] == [
        *("Model", "Data", "Sandbox", "Rewards", "Disk", "Layout"),
        *("Memory", "generate", "train", "sync", "Host", "No"),
    ]
    assert "Layout: 1 x 2 GPUs, data 1" in report
    assert not Path("runs").exists()


def test_a_name_on_hugging_face_is_checked_without_its_weights(check, models, monkeypatch):
    def download(name, allow_patterns, ignore_patterns):
        Path("snapshot").mkdir()
        for pattern in allow_patterns:
            for path in (models / "llama").glob(pattern):
                shutil.copy(path, "snapshot")
        return "snapshot"

    monkeypatch.setattr("megarl.weights.source.snapshot_download", download)
    assert check("model.path=someone/model").endswith("No problems found.\n")
    assert not list(Path("snapshot").glob("*.safetensors"))


def test_every_problem_is_shown_at_once(check, models):
    shutil.copytree(models / "llama", "hollow", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.write_rows("rows.jsonl", [*ROWS, {"prompt": [7]}])
    faults = {
        "model.path=hollow": "hollow",
        "data.eval=null": "rows.jsonl, line 4",
        "parallel.tensor=3": "parallel.tensor is 3",
        "algorithm.advantage=gone.py:f": "gone.py:f names no Python file",
        "run.dir=rows.jsonl/run": "rows.jsonl is not a folder",
        "slurm.container.image=gone.sif": "gone.sif, which does not exist",
    }
    with pytest.raises(UserError, match="There are 6 problems") as refusal:
        check(*faults)
    assert [text for text in faults.values() if text not in str(refusal.value)] == []


def test_a_reward_is_tried_on_each_kind_of_row(check):
    tiny.write_rows("rows.jsonl", [{"prompt": "a", "data_source": source} for source in "aab"])
    Path("mine.py").write_text("def score(solution_str, data_source):\n    return {'a': 1}[data_source]\n")
    with pytest.raises(UserError, match=r"(?s)mine.py:score failed on rows.jsonl, line 3.*KeyError: 'b'"):
        check("rewards=[{type: python, function: 'mine.py:score'}]")


def test_a_sandbox_that_does_not_start_is_a_problem(check):
    with pytest.raises(UserError, match="cannot isolate code here"):
        check("rewards=null", "sandbox.runtime=apptainer", "sandbox.image=gone.sif")


def test_the_proposed_layout_passes_the_check(check):
    small = ["slurm.gpu_memory_gib=0.008", "rollout.sync_bucket_mb=0.01"]
    with pytest.raises(UserError, match=r"(?s)will not fit.*To train.*It fits with") as refusal:
        check(*small)
    assert check(*small, *str(refusal.value).splitlines()[-1].split()).endswith("No problems found.\n")
