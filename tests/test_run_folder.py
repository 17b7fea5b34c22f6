"""What a resume finds in a run folder, and what it must refuse."""

import math
import shutil
from types import SimpleNamespace

import pytest

from megarl.checkpoints.identity import check_identity, identify
from megarl.config.schema import Config
from megarl.errors import UserError
from megarl.records import Task
from megarl.runtime.run_folder import RunFolder
from megarl.weights.source import open_model
from tests import tiny

TASKS = [Task(index, "", f"prompt {index}", [1], {"answer": index}) for index in range(6)]


def config_for(folder, model="m", **run):
    return Config(model={"path": str(model)}, data={"train": "t"}, run={"dir": folder, **run})


def test_a_resume_takes_the_newest_whole_checkpoint_and_rewinds_the_records(tmp_path):
    folder = RunFolder(tmp_path)
    folder.begin(config_for(tmp_path))
    for name in ("step-000002", "step-999999", "step-1000000", "step-1000001.partial", "step-000002-best"):
        (tmp_path / "checkpoints" / name).mkdir(parents=True)
    assert [path.name for path in folder.checkpoints()] == ["step-000002", "step-999999", "step-1000000"]
    for step in (1, 2, 3):
        folder.append("metrics.jsonl", {"step": step, "loss": math.nan})
        folder.write_rollouts(step, ["{}\n"])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    folder.begin(config_for(tmp_path, steps=7), step=2)
    assert folder.read("metrics.jsonl") == [{"step": 1, "loss": None}, {"step": 2, "loss": None}]
    assert (
        len(list(tmp_path.glob("rollouts/*"))) == 2
        and "steps: 100" in (tmp_path / "config-1.yaml").read_text()
    )
    folder.prune_checkpoints(1)
    assert {path.name for path in tmp_path.glob("checkpoints/*")} == {"step-1000000", "step-000002-best"}


def identity(model, tasks=TASKS, ranks=1, **run):
    """The ranks take turns here, and each is told the sums of those before it."""
    config, earlier = config_for("unused", model, **run), []
    for rank in range(ranks):
        sums, before = [], iter(earlier)

        def gather(total, sums=sums, before=before):
            sums.append(total + next(before, 0))
            return sums[-1:]

        world = SimpleNamespace(rank=rank, size=ranks, gather=gather)
        result, earlier = identify(config, open_model(config.model), tasks, [], world), sums
    return result


def test_a_run_is_known_by_the_content_of_its_files_at_any_size(models, tmp_path):
    moved = shutil.copytree(models / "llama", tmp_path / "moved", copy_function=shutil.copyfile)
    (moved / "README.md").write_text("new")
    assert identity(moved, ranks=3) == identity(models / "llama")


@pytest.mark.parametrize("change", ["weights", "template", "order", "column", "seed"])
def test_a_change_of_content_is_refused_by_name(models, tmp_path, change):
    model = tiny.save_model(tmp_path, "llama", initializer_range=0.2 if change == "weights" else 0.1)
    shutil.copyfile(models / "llama" / "config.json", model / "config.json")
    if change == "template":
        (model / "chat_template.jinja").write_text("{{ messages }}")
    tasks = {
        "order": [Task(5 - task.index, "", task.prompt, [1], task.columns) for task in TASKS],
        "column": [*TASKS[:5], Task(5, "", "prompt 5", [1], {"answer": 6})],
    }
    now = identity(model, tasks.get(change, TASKS), seed=int(change == "seed"))
    key = "data.train" if change in tasks else "run.seed" if change == "seed" else "model.path"
    with pytest.raises(UserError, match=rf"Cannot resume from here: {key} [^;]*$"):
        check_identity(now, identity(models / "llama"), "here")
