"""MLflow, TensorBoard and Weights & Biases, through their real clients."""

import json
import math
import os
import socket
import subprocess
import sys
from collections import defaultdict

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megarl.commands.report import write_report
from megarl.config.reader import read_config
from megarl.config.schema import Config
from megarl.config.tracking import TrackingConfig
from megarl.errors import UserError
from megarl.runtime.run_folder import RunFolder
from megarl.tracking.clients.mlflow import mlflow_name
from megarl.tracking.ledger import Entry, Ledger, repeats
from megarl.tracking.parameters import read_parameters
from megarl.tracking.trackers import Trackers, catch_up, check_trackers
from tests.local_trackers import (
    QUIET,
    in_mlflow,
    in_tensorboard,
    in_wandb,
    mlflow_server,
    wandb_server,
)
from tests.test_interruptions import FILTER
from tests.test_train_command import lines, megarl
from tools.kill_and_resume import write_config

BOARD = TrackingConfig(tensorboard=True)
HARD_EXIT = """
import sys, time
from pathlib import Path
from megarl.config.schema import RunConfig
from megarl.config.tracking import TrackingConfig
from megarl.runtime.placement import read_placement
from megarl.runtime.watch import Watch
from megarl.tracking.trackers import Trackers

trackers = Trackers(TrackingConfig(tensorboard=True), print)
Watch(RunConfig(stall_minutes=1e-9), read_placement(), print).before_hard_exit = trackers.close
trackers.follow(Path(sys.argv[1]), None)
time.sleep(60)
"""


@pytest.fixture(autouse=True)
def only_this_machine(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    homes = {f"WANDB_{kind}_DIR": str(tmp_path / "wandb-home") for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (QUIET | homes).items():
        monkeypatch.setenv(name, value)


def begun(path, steps=(1, 2), **sections):
    path.mkdir(exist_ok=True)
    folder = RunFolder(path)
    folder.begin(Config(model={"path": "m"}, data={"train": "t"}, run={"dir": path}, **sections))
    for step in steps:
        folder.append("metrics.jsonl", {"step": step, "loss": step / 2})
    return folder


def recorded(folder):
    points = defaultdict(list)
    for prefix, name in [("", "metrics.jsonl"), ("eval/", "eval.jsonl")]:
        for line in lines(folder / name):
            for key in line.keys() - {"step", "timestamp"}:
                points[prefix + key].append((line["step"], math.nan if line[key] is None else line[key]))
    return dict(points)


def assert_same(actual, expected, values_of=lambda name: True):
    assert actual.keys() == expected.keys()
    for name in expected:
        (steps, values), (right_steps, right_values) = (
            zip(*each[name], strict=True) for each in (actual, expected)
        )
        assert steps == right_steps, name
        assert not values_of(name) or values == pytest.approx(right_values, rel=1e-6, nan_ok=True), name


@pytest.mark.slow
def test_every_step_arrives_once_after_an_exception_sigterm_and_a_clean_end(tmp_path, monkeypatch):
    folder = tmp_path / "run"
    monkeypatch.setenv("WANDB_API_KEY", "open-sesame".ljust(40, "0"))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "120")  # the server starts while the run does
    with mlflow_server(tmp_path) as uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.replace("//", "//user:open-sesame@"))
        train = ["train", write_config(tmp_path, steps=6), FILTER, "parallel.data=1", f"run.dir={folder}"]
        train += [
            "rollout.engine=transformers",
            "tracking={mlflow: {experiment: e}, tensorboard: true, wandb: true, exit_seconds: 120}",
        ]
        # Step 3 is after the checkpoint, so the second start makes it again.
        for trouble, changes, status, steps, ending in [
            ("raise 0 4", [], 2, 3, "FAILED"),
            ("terminate 0 5", [], 143, 5, "KILLED"),
            ("none 0 0", ["run.keep_checkpoints=1"], 0, 6, "FINISHED"),
        ]:
            monkeypatch.setenv("TROUBLE", trouble)
            result, expected = megarl(*train, *changes), recorded(folder)
            assert result.returncode == status and "Warning" not in result.stdout, (
                result.stdout + result.stderr
            )
            assert [step for step, _ in expected["loss"]] == list(range(1, steps + 1))
            points, run = in_mlflow(uri, "e")
            assert run.info.status == ending
            assert_same(points, {mlflow_name(name): expected[name] for name in expected}, repeats)
            assert_same(in_tensorboard(folder), expected)
            assert_same(in_wandb(folder), expected)
        assert [step for step, _ in points["eval/pass_at_1"]] == [0, 4, 6]
        assert (run.data.params["run.keep_checkpoints"], run.data.tags["run.keep_checkpoints"]) == ("2", "1")
        assert [sample["step"] for sample in lines(folder / "samples.jsonl")] == [1, 2, 3, 4, 5, 6]
    assert not [path for path in folder.rglob("*") if path.is_file() and b"sesame" in path.read_bytes()]
    # With nothing left to send, it does not miss the server.
    assert megarl(*train, *changes).stdout.count("\n") == 1


@pytest.mark.slow
def test_an_online_wandb_run_goes_on_from_the_rows_that_its_server_has(tmp_path, monkeypatch):
    folder = begun(tmp_path, steps=[1, 2, 3])
    with wandb_server() as (address, runs):
        for name, value in {"BASE_URL": address, "MODE": "online", "API_KEY": "0" * 40}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        catch_up(TrackingConfig(wandb=True), tmp_path, pytest.fail)
        (rows,) = runs.values()
        rows.pop()  # as if it had still been queued when the job was killed
        folder.append("metrics.jsonl", {"step": 4, "loss": 2})
        catch_up(TrackingConfig(wandb=True), tmp_path, pytest.fail)
    assert [(row["step"], row["loss"]) for row in map(json.loads, rows)] == [(n, n / 2) for n in (1, 2, 3, 4)]


def test_a_finished_run_is_sent_to_a_tracker_that_is_added_later(tmp_path):
    begun(tmp_path).final.mkdir()
    result = megarl("train", tmp_path / "config.yaml", "tracking.tensorboard=true")
    assert result.returncode == 0 and "already finished" in result.stdout
    assert in_tensorboard(tmp_path) == {"loss": [(1, 0.5), (2, 1)]}
    events = list(tmp_path.glob("tensorboard/*"))
    catch_up(BOARD, tmp_path, pytest.fail)
    assert list(tmp_path.glob("tensorboard/*")) == events


def test_an_attempt_that_was_killed_before_any_save_is_sent_by_the_next(tmp_path):
    begun(tmp_path)
    Ledger(tmp_path, "tensorboard").continue_with("tensorboard", 0)
    folder, trackers = begun(tmp_path, steps=[]), Trackers(BOARD, pytest.fail)
    trackers.follow(tmp_path, tmp_path / "attempt-1")
    folder.append("metrics.jsonl", {"step": 1, "loss": 7})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "lo')
    trackers.close()
    assert in_tensorboard(tmp_path / "attempt-1") == {"loss": [(1, 0.5), (2, 1)]}
    assert in_tensorboard(tmp_path) == {"loss": [(1, 7)]}


def test_the_watchs_hard_exit_waits_for_the_trackers(tmp_path):
    begun(tmp_path)
    assert subprocess.run([sys.executable, "-c", HARD_EXIT, tmp_path], timeout=50).returncode == 1
    assert in_tensorboard(tmp_path) == {"loss": [(1, 0.5), (2, 1)]}


@pytest.mark.parametrize(
    ("listens", "seconds", "reason"), [(True, 2, "exit_seconds"), (False, 60, "refused")]
)
def test_a_tracker_that_hangs_or_is_down_is_reported_once(tmp_path, monkeypatch, listens, seconds, reason):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:sesame@127.0.0.1:{silent.getsockname()[1]}")
        catch_up(TrackingConfig(mlflow=True, exit_seconds=seconds), begun(tmp_path).path, (said := []).append)
    (warning,) = said
    assert "MLflow" in warning and reason in warning and "sesame" not in warning


def test_of_a_step_made_again_only_changed_results_are_sent(tmp_path):
    first = [Entry("", step, 0, {"loss": 1, "lr": None, "time/step": 1}) for step in (1, 2)]
    ledger = Ledger(tmp_path, "any")
    ledger.continue_with("id", None)
    ledger.add(first)
    del ledger
    with (tmp_path / "trackers" / "any.jsonl").open("a") as file:
        file.write('["sent", ["", 3')
    ledger = Ledger(tmp_path, "any")
    ledger.continue_with("id", None)
    again = [
        first[0],
        Entry("", 2, 9, {"loss": 2, "lr": None, "time/step": 2}),
        Entry("eval/", 2, 9, {"loss": 1}),
    ]
    assert ledger.news(again) == [Entry("", 2, 9, {"loss": 2}), again[2]]
    ledger.continue_with("id", 1)  # the tracker lost the second
    assert ledger.news(again) == again[1:]
    ledger.continue_with("another", None)
    assert ledger.news(again) == again


@given(st.lists(st.text("a/.+* é\n", max_size=6), unique=True))
@example(["x" * 300, "x" * 301, "pass@1", "..a"])
def test_mlflow_takes_every_name_and_keeps_them_apart(names):
    from mlflow.utils.validation import _validate_metric

    for name in names:
        _validate_metric(mlflow_name(name), 0.0, 0, 0)
    assert len(set(map(mlflow_name, names))) == len(names)


def test_parameters_and_the_report_hold_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "sesame-3")
    options = {
        "apiKey": "sesame",
        "judge_key": "sesame",
        "auth": {"me": "sesame"},
        "urls": ["http://me:sesame@judge/", "http://judge/?sig=sesame"],
        "turns": 2,
    }
    options |= {"header": "Bearer sesame-3", "flag": "--env=HF_TOKEN=sesame"}
    begun(tmp_path, rollout={"pipeline_options": options}, slurm={"setup": "wandb login sesame"})
    parameters = read_parameters(tmp_path / "config.yaml")
    assert "sesame" not in str(parameters) + write_report(tmp_path).read_text()
    assert (parameters["rollout.pipeline_options.turns"], parameters["rollout.max_new_tokens"]) == (2, 256)


def test_mistakes_are_found_before_the_run(monkeypatch):
    with pytest.raises(UserError, match="MLFLOW_TRACKING_PASSWORD") as refusal:
        read_config("quickstart", ["tracking.mlflow.uri=http://me:sesame@127.0.0.1"])
    assert "sesame" not in str(refusal.value)
    with pytest.raises(UserError, match="needs a server"):
        check_trackers(read_config("quickstart", ["tracking.mlflow=true"]).tracking)
    assert read_config("quickstart", ["tracking.wandb=false"]).tracking.trackers == []
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"megarl\[wandb\]"):
        check_trackers(TrackingConfig(wandb=True))
