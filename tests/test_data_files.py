"""Each format gives the same tasks, or a message that says why not."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

from megarl.checkpoints.identity import contents
from megarl.config.data import DataConfig, Source
from megarl.config.schema import Config
from megarl.data import task_set
from megarl.data.rows import read_rows
from megarl.data.tokenizer import Tokenizer
from megarl.errors import UserError
from megarl.slurm.container import container_command
from tests.reading import read_data, saved

ROWS = [
    {"question": 'a, "b";\nc', "answer": "[1, 2]"},
    {"prompt": [{"role": "user", "content": "é"}], "reward_model": {"ground_truth": "007"}},
    {"question": "d", "test_list": ["assert f(1) == 'a'"]},
    {"question": "e", "input_output": {"inputs": ["1"], "outputs": ["2"]}},
    {"question": "f", "input_output": {"inputs": ["1"], "outputs": ["2"], "fn_name": "g"}},
]


@pytest.fixture(scope="module")
def read(models):
    tokenizer = Tokenizer(models / "llama")
    return lambda source, **data: read_data(tokenizer, source, None, **data)


def essence(result):
    return [(task.index, task.prompt, task.suite, task.answer) for task in result.tasks]


@pytest.fixture
def expected(read, tmp_path):
    tasks = essence(read(saved(tmp_path / "clean" / "rows.jsonl", ROWS)))
    assert [answer for *_, answer in tasks] == ["[1, 2]", "007", None, None, None]
    return tasks


@pytest.mark.parametrize("ending", ["jsonl.gz", "json", "json.gz", "parquet", "csv", "csv.gz", "tsv"])
def test_every_format_gives_the_same_tasks(read, expected, tmp_path, ending):
    assert essence(read(saved(tmp_path / f"rows.{ending}", ROWS))) == expected


def test_what_pandas_writes_gives_the_same_tasks(read, expected, tmp_path):
    frame = pd.DataFrame(ROWS)
    frame.to_csv(tmp_path / "rows.csv", sep=";", encoding="utf-8-sig")
    frame.to_json(tmp_path / "rows.json", orient="records", lines=True)
    frame.astype({"question": "category"}).to_parquet(tmp_path / "rows.parquet")
    saved(tmp_path / "wrapped.json", json.dumps({"data": ROWS}, indent=1).encode())
    for name in ("rows.csv", "rows.json", "rows.parquet", "wrapped.json"):
        assert essence(read(tmp_path / name)) == expected, name


def test_a_csv_that_pandas_made_of_parquet_gives_the_same_tasks(read, tmp_path):
    chat = [{"role": "system", "content": "it's 'a' \\"}, {"role": "user", "content": 'array(1 2) "b"'}]
    rows = [
        {"prompt": chat, "answer": "1"},
        {"question": "a", "test_list": ["assert f(1)", "assert f('a' 'b')"]},
        {"question": "b", "input_output": {"inputs": [[1, -2], [3, 4]], "outputs": [5, 6], "fn_name": "f"}},
    ]
    pd.read_parquet(clean := saved(tmp_path / "rows.parquet", rows)).to_csv(tmp_path / "rows.csv")
    assert essence(read(tmp_path / "rows.csv")) == essence(read(clean)) and len(read(clean).tasks) == 3


def test_nan_is_a_gap_in_any_column(read, expected, tmp_path):
    rows = pd.DataFrame(ROWS).assign(ground_truth=float("nan"), chat_template_kwargs=float("nan"))
    assert essence(read(saved(tmp_path / "rows.jsonl", rows.to_dict("records")))) == expected


def test_globs_and_lists_are_numbered_through_their_files(read, expected, tmp_path):
    first, second = saved(tmp_path / "p-1.csv", ROWS[:2]), saved(tmp_path / "p-2.parquet", ROWS[2:])
    for source in (tmp_path / "p-*", [str(first), {"path": str(second)}]):
        assert essence(result := read(source)) == expected
        assert result.tasks[3].origin == f"{second}, row 1 (from 0)"
        assert result.tasks[0].columns["test_list"] is None
        assert result.config.data.files == [str(first), str(second)]
    assert read(first, eval=str(tmp_path / "p-*.csv")).data.held_out().set_names == ["p", "p"]
    with pytest.raises(UserError, match="No file matches"):
        read(tmp_path / "q-*")


def test_hugging_face_data_sets_are_read_from_disk(read, expected, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for split, rows in (("train", ROWS), ("test", ROWS[:1])):
        saved(tmp_path / "repo" / "main" / f"{split}-0.parquet", rows)
    (tmp_path / "repo" / "README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files:\n  - {split: train, path: main/train-*}\n---\n"
    )
    repo = {"path": str(tmp_path / "repo"), "config": "main"}
    assert essence(read(repo)) == expected
    assert essence(read(repo | {"split": "train[:2]"})) == expected[:2]
    whole = datasets.Dataset.from_parquet(str(tmp_path / "repo" / "main" / "train-0.parquet"))
    datasets.DatasetDict(train=whole, test=whole.select([0])).save_to_disk(tmp_path / "both")
    result = read(tmp_path / "both", eval=str(tmp_path / "both"))
    assert essence(result) == expected and result.data.held_out().set_names == ["both"]
    with pytest.raises(UserError, match="has the splits train, test"):
        read({"path": str(tmp_path / "both"), "split": "dev"})

    mixed = [{"prompt": [{"role": "user", "content": "a"}], "answer": answer} for answer in (1, "b")]
    features = datasets.Features(prompt=datasets.List(datasets.Json()), answer=datasets.Json())
    datasets.Dataset.from_list(mixed, features).save_to_disk(tmp_path / "mixed")
    assert [row.columns for row in read_rows(str(tmp_path / "mixed"))] == mixed
    with pytest.raises(UserError, match="leave out `split`"):
        read({"path": str(tmp_path / "mixed"), "split": "train[:1]"})

    monkeypatch.setattr(task_set, "LARGE_ROWS", 1)
    first, second = (contents(read(repo | {"split": f"train[{n}:{n + 2}]"}).data.train) for n in (0, 2))
    assert first != second


def test_a_name_is_told_from_a_mistyped_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    names = ["openai/gsm8k", "a/Math-1.5", "data/gone", "a/rows.jsonl", "gone", "/a/b", "./a", "a/*"]
    assert [name for name in names if Source(path=name).is_hub_name] == names[:2]
    assert DataConfig(train="openai/gsm8k", eval="data").files == ["data"]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff\r\nQuestion;ANSWER;;\r\na,b;4;;\r\n;;;\r\n\r\nc;5\r\n",
        "sep=;\nquestion;answer\na,b;4\nquestion;answer\nc;5",
        'question, answer \n"a,b", 4\nc, "5"\n',
        "question\tanswer\ra,b\t4\rc\t5\r",
    ],
)
def test_csv_as_people_save_it(read, tmp_path, content):
    clean = saved(tmp_path / "rows.jsonl", [{"question": "a,b", "answer": 4}, {"question": "c", "answer": 5}])
    assert essence(read(saved(tmp_path / "rows.csv", content.encode()))) == essence(read(clean))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'question,answer\n"a\nb",1\nc,d,2\n', "a.csv, line 4 has more cells"),
        ("a.csv", b'question,answer\na,1\n"b,2\nc,3\n', "a.csv, line 3: unexpected end"),
        ("a.csv", b"question,answer,answer\na,1,2\n", "two columns are named `answer`"),
        ("a.csv", b"question,answer\n\n,1\n", "a.csv, line 3: the row needs"),
        ("a.csv", b"prompt,answer\n[{'role': 'user',1\n", "line 2: `prompt` must be"),
        ("a.csv", b"question;answer\na;1,005\nb;0,125\n", "line 3: the answer 0,125 may have a decimal"),
        ("a.csv", "question\né".encode("cp1252"), "save as CSV UTF-8"),
        ("a.json", b'[{"prompt": "a"},\n {"prompt" "b"}]', "a.json, line 2, column 12"),
        ("a.json", b'[{"prompt": "a"}\n {"prompt": "b"}]', "a.json, line 2, column 2"),
        ("a.json", b'[{"prompt": "a"},\n\n 3]', r"line 3 \(row 1\) holds"),
        ("a.json", b'[{"prompt": "a"}]\n[{"prompt": "b"}]', "to end with the list"),
        ("a.jsonl", b'{"prompt": ' + b"[" * 10**6, "nested too deeply"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}')[:-9], "Cannot read the data file"),
        ("a.parquet", b"version https://git-lfs", "Cannot read .*a.parquet as Parquet"),
        ("a.parquet", [{"prompt": "a", "answer": 1}, {"answer": 1}], r"a.parquet, row 1 \(from 0\): the row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_place(read, tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(saved(tmp_path / name, content))


def test_a_container_gets_the_folders_of_globs_and_of_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", "/downloads")
    saved(tmp_path / "a" / "deep" / "rows.csv", ROWS)
    data = {"train": [str(tmp_path / "*" / "**" / "*.csv"), "openai/gsm8k"]}
    config = Config(model={"path": "m"}, data=data, slurm={"container": {"image": "x.sif"}})
    assert {f"--bind={tmp_path}/a/deep", "--bind=/downloads"} <= set(
        container_command(config, Path("/cache"))
    )
