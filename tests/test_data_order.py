"""The order of tasks, and sources that are too large to try at the start."""

import json
import random
import tempfile
from collections import Counter

import numpy as np
import pytest

from megarl.checkpoints.identity import contents
from megarl.data import store, task_set
from megarl.data.stream import Mix, Pool, TaskStream, evaluation_draws, whose_turn
from megarl.data.tokenizer import Tokenizer
from megarl.errors import UserError
from megarl.records import Task
from tests.reading import read_data, saved

TASKS = [Task(index, "", "", [], {}) for index in range(20)]


def stream_of(count, seed=0):
    return TaskStream(Mix([Pool(np.arange(count))], TASKS.__getitem__), seed)


def rows_of(draws):
    return [draw.task.index for draw in draws]


@pytest.fixture(scope="module")
def tokenizer(models):
    return Tokenizer(models / "llama")


@pytest.fixture
def all_are_large(monkeypatch, tmp_path):
    limits = {"LARGE_ROWS": 10, "_SAMPLE": 2, "_MOST_LONG_ROWS": 5, "_MOST_BYTES_HELD": 0}
    for name, value in limits.items():
        monkeypatch.setattr(task_set, name, value)
    monkeypatch.setattr(store, "_MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_a_retired_task_is_never_drawn_again():
    stream = stream_of(3)
    stream.retired |= {0, 2}
    assert rows_of(stream.take(4)) == [1] * 4
    stream.retired.add(1)
    assert stream.is_exhausted


def test_each_epoch_has_every_task_once_in_the_order_that_checkpoints_rely_on():
    expected = [row for epoch in (0, 1) for row in random.Random(f"0/order/{epoch}").sample(range(20), 20)]
    assert rows_of(stream_of(20).take(40)) == expected


def test_draws_depend_on_the_seed_alone():
    stream = stream_of(6)
    draws = stream.take(4) + stream.take(5)
    assert draws == stream_of(6).take(9)
    others = stream_of(6, seed=1).take(9) + evaluation_draws(TASKS[:6], seed=0)
    seeds = [draw.seed + sample for draw in draws + others for sample in range(64)]
    assert len(set(seeds)) == len(seeds)


@pytest.mark.parametrize("seed", range(10))
def test_a_jump_finds_the_same_turn_as_counting_from_the_start(seed):
    weights = random.Random(seed).choices([0.25, 1, 2, 3, 7, 64], k=2 + seed % 4)
    turns = sorted(((k + 0.5) / weight, pool, k) for pool, weight in enumerate(weights) for k in range(100))
    assert [whose_turn(weights, number) for number in range(100)] == [turn[1:] for turn in turns[:100]]


@pytest.mark.parametrize("weight", [3, None])
def test_a_mix_keeps_its_shares_and_resumes_at_any_draw(tokenizer, tmp_path, weight):
    few = str(saved(tmp_path / "few.parquet", [{"prompt": "a"}] * 2))
    many = str(saved(tmp_path / "many.jsonl", [{"prompt": "b"}] * 10))
    mix = read_data(tokenizer, [{"path": few, "weight": weight}, many]).data.mix()
    counts = Counter(rows_of(TaskStream(mix, 0).take(120)))
    assert [counts[row] for row in range(12)] == ([45] * 2 + [3] * 10 if weight else [10] * 12)
    unbroken = TaskStream(mix, 0)
    for row in range(12):
        resumed = TaskStream(mix, 0)
        resumed.drawn, resumed.retired = unbroken.drawn, set(unbroken.retired)
        assert (draws := resumed.take(3)) == unbroken.take(3) and min(rows_of(draws)) >= row
        unbroken.retired.add(row)
    assert unbroken.is_exhausted


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_a_large_source_gives_the_tasks_that_trying_every_row_does(tokenizer, tmp_path, all_are_large, name):
    pick = random.Random(0).choice
    rows = [
        {"prompt": "c" * pick([1, 5, 9, 40]), "answer": pick("12 "), "pad": "h" * 999} for _ in range(300)
    ]
    path = saved(tmp_path / name, rows)
    usable = [n for n, row in enumerate(rows) if len(row["prompt"]) < 20 and row["answer"].strip()]
    lazy, whole = (read_data(tokenizer, path, None, max_prompt_tokens=20, vet_all=flag) for flag in (0, 1))
    assert len(lazy.tasks) < 10 and [task.index for task in whole.tasks] == usable
    stream = TaskStream(lazy.data.mix(), 0)
    drawn = sorted((draw.task for draw in stream.take(len(usable))), key=lambda task: task.index)
    assert [(task.index, task.prompt_ids, task.answer, task.columns) for task in drawn] == [
        (task.index, task.prompt_ids, task.answer, task.columns) for task in whole.tasks
    ]
    assert any(message.startswith("Left out 64 of 300 rows so far") for message in lazy.messages)
    stream.retired |= set(usable)
    assert stream.is_exhausted


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.csv"])
def test_the_odd_rows_of_a_large_source_are_found_at_the_start(tokenizer, tmp_path, all_are_large, name):
    rows = [{"prompt": [{"role": "user", "content": "c" * (n % 7 + 1)}], "answer": "1"} for n in range(300)]
    rows[200] = rows[3] | {"answer": None, "test_list": ["assert f()"]}
    rows[201] = rows[3] | {"prompt": [{"role": "user", "content": "c" * 600}]}
    result = read_data(tokenizer, saved(tmp_path / name, rows), None)
    assert "Left out 1 of 300" in result.messages[1] and 9 <= result.data.train[0].longest < 300
    (coding,) = [task for task in result.data.examples if task.suite]
    assert coding.suite.tests == ("assert f()",) and not {"suite", "columns"} & vars(coding).keys()
    rows[250] = {"answer": "1"}
    with pytest.raises(UserError, match=r"(line 25[12]|row 250).*the row needs"):
        read_data(tokenizer, saved(tmp_path / name, rows), None)


def test_a_large_source_is_unpacked_once_and_known_by_its_content(
    tokenizer, tmp_path, all_are_large, monkeypatch
):
    def known(name, last):
        return contents(
            read_data(tokenizer, saved(tmp_path / name, [{"prompt": "a"}] * 20 + [last])).data.train
        )

    alone = known("one.jsonl", {"prompt": "b"})
    assert not list(tmp_path.glob("megarl-*"))  # so a process that is killed leaves nothing
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "a")
    assert alone == known("one.jsonl", {"prompt": "b"}) == known("moved.jsonl", {"prompt": "b"})
    (copy,) = tmp_path.glob("megarl-*")
    whole = copy.read_bytes()
    copy.write_bytes(bytes(8) + whole[8:50])  # as a killed rank leaves it
    assert known("one.jsonl", {"prompt": "b"}) != known("one.jsonl", {"prompt": "c"})
    assert copy.read_bytes() == whole
    store.unname_copies()
    assert not list(tmp_path.glob("megarl-*"))


def test_a_run_that_began_in_format_1_keeps_its_tasks(tokenizer, tmp_path, all_are_large):
    rows = [{"prompt": "a", "answer": 1, "Level": 2}, {"problem": "b", "solution": "\\boxed{1}"}] * 10
    path = saved(tmp_path / "rows.jsonl", rows)
    for identity in ({}, {"data.format": 1}):
        saved(tmp_path / "checkpoints/step-000001/progress.json", json.dumps({"identity": identity}).encode())
        data = read_data(tokenizer, path, None, run_dir=tmp_path).data
        assert [task.index for task in contents(data.train)] == list(range(0, 20, 2))
        assert data.examples[0].columns == rows[0] | {"problem": None, "solution": None}
        order = random.Random("0/order/0").sample(range(0, 20, 2), 10)
        assert rows_of(TaskStream(data.mix(), 0).take(10)) == order
