"""Saves rows in each format, and reads them as a run does."""

import csv
import gzip
import io
import json
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq

from megarl.config.schema import Config
from megarl.data.run_data import read_run_data


def saved(path, rows):
    """`rows` may be the file's bytes."""
    path.parent.mkdir(exist_ok=True, parents=True)
    if isinstance(rows, bytes):
        path.write_bytes(rows)
        return path
    kind, names = path.suffixes[0], list(dict.fromkeys(name for row in rows for name in row))
    if kind == ".parquet":
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), path)
        return path
    text = io.StringIO()
    if kind == ".json":
        json.dump(rows, text, indent=2)
    elif kind == ".jsonl":
        text.writelines(json.dumps(row) + "\n" for row in rows)
    else:
        cells = [[row.get(name) for name in names] for row in rows]
        cells = [[json.dumps(c) if isinstance(c, list | dict) else c for c in line] for line in cells]
        csv.writer(text, delimiter="," if kind == ".csv" else "\t").writerows([names, *cells])
    path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)(text.getvalue().encode()))
    return path


def read_data(tokenizer, train, rewards=("python",), given_column=None, run_dir="absent", **data):
    extra = {"python": {"function": "f.py:f"}}
    config = Config(
        model={"path": "m"},
        data={"train": train if isinstance(train, list | dict) else str(train), **data},
        rewards=rewards and [{"type": name, **extra.get(name, {})} for name in rewards],
        rollout={"max_new_tokens": 8},
        algorithm={"cross_entropy_coef": 1, "cross_entropy_column": given_column} if given_column else {},
        run={"dir": run_dir},
    )
    messages = []
    result = read_run_data(config, 512, tokenizer, messages.append)
    tasks = [task for each in result.train for task in each.tried.values()]
    return SimpleNamespace(data=result, tasks=tasks, messages=messages, config=config)
