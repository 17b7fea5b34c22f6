"""The Python API, as scripts use it."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

import megarl
from megarl.api.settings import resolve_config
from tests import users_parts
from tests.test_train_command import TORCHRUN

ROWS = [{"prompt": "a bad", "test_list": ["assert f() == 1"], "code": "def f(): return 1"}]
SMALL = {"engine": "transformers", "prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 8}
MINIMAL = {"model": {"path": "m"}, "data": {"train": "t.jsonl"}}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(source, *launcher, **options):
    Path("script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, *launcher, "script.py"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def output_of(process):
    try:
        return process.communicate(timeout=200)[0]
    finally:
        process.terminate()


def test_importing_megarl_loads_nothing_and_no_module_hides_a_name():
    code = "import sys, megarl; assert not {'pydantic', 'torch'} & sys.modules.keys()"
    subprocess.run(
        [sys.executable, "-c", f"{code}; megarl.train; assert 'torch' not in sys.modules"], check=True
    )
    assert not {path.stem for path in Path(megarl.__file__).parent.iterdir()} & set(megarl.__all__)


def test_keywords_merge_into_the_config_and_overrides_come_last():
    plain = resolve_config("quickstart", [], {})
    merged = resolve_config("quickstart", ["run.seed=2"], {"run": {"seed": 1, "dir": Path("here")}})
    assert merged.run == plain.run.model_copy(update={"seed": 2, "dir": Path("here")})


def test_functions_become_names():
    rewards = [users_parts.share_of_a, {"function": partial(users_parts.share_of_a, by="3"), "weight": 2}]
    first, second = resolve_config(MINIMAL, [], {"rewards": rewards}).rewards
    assert first.function == second.function == f"{users_parts.__file__}:share_of_a"
    assert (second.options, second.weight) == ({"by": "3"}, 2)
    installed = resolve_config(MINIMAL, [], {"rewards": pytest.approx}).rewards[0].function
    assert installed == f"{pytest.approx.__module__}:approx"


def test_equal_rows_make_an_equal_config():
    first, again, other = (resolve_config(MINIMAL, [], {"data": {"train": ROWS * n}}) for n in (1, 1, 2))
    assert first == again != other
    assert json.loads(Path(first.data.files[0]).read_text()) == ROWS[0]


@pytest.mark.parametrize(
    ("overrides", "sections", "message"),
    [
        ([], {"rewards": [lambda completions: []]}, "<lambda>, so it needs a name at the top level"),
        ([], {"rollot": {"top_k": 1}}, "Did you mean rollout.top_k"),
        ([], {"run": {"steps": {1}}}, "run.steps cannot be a set"),
        ([], {"data": {"train": [{"prompt": b"a"}]}}, "Row 0 of the train data holds a bytes"),
        ([], {"data": {"train": [*ROWS, "b"]}}, "Row 1 of the train data is a str"),
        ([{"run.steps": 1}], {}, "Give each override as text"),
    ],
)
def test_a_mistake_is_explained(overrides, sections, message):
    with pytest.raises(megarl.UserError, match=message):
        megarl.train(MINIMAL, *overrides, **sections)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["def f(completions): pass", "go(f)"], "which would run line 4 again"),
        (["if __name__ == '__main__':", "    def f(completions): pass", "    go(f)"], "needs a name"),
        (["del __file__", "def f(completions): pass", "go(f)"], "in a notebook import it"),
        (["megarl.user_code.load_function('script.py:go')"], None),
    ],
)
def test_a_function_that_others_could_not_import_is_refused(lines, message):
    if not message:
        lines = ["if __name__ != '__main__': go(None)", "import megarl.user_code", *lines]
    head = ["import megarl", f"def go(f): megarl.train({MINIMAL}, rewards=f)"]
    assert (message or "calls megarl as it is imported") in output_of(script("\n".join(head + lines)))


def test_grade_and_submit_return_their_output_and_raise_the_commands_message():
    completions = [{"index": 0, "completion": f"def f(): return {n}"} for n in (1, 2)]
    assert [line["reward"] for line in megarl.grade(ROWS, completions, "sandbox.runtime=local")] == [1, 0]
    assert "#SBATCH --nodes=3" in megarl.submit(MINIMAL, slurm={"nodes": 3}, dry_run=True)
    with pytest.raises(megarl.UserError, match=r"^Unknown config key sandbox.runtme"):
        megarl.grade(ROWS, None, "sandbox.runtme=local")


def test_ctrl_c_ends_the_command_and_then_reaches_the_script():
    source = f"""
        import signal, megarl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sleeper = {{"index": 0, "completion": "import time\\ndef f(): time.sleep(60)"}}
        try:
            megarl.grade({ROWS}, [sleeper], "sandbox.runtime=local")
        except KeyboardInterrupt:
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            print("The script goes on.")
    """
    process = script(source, start_new_session=True)
    while len(descendants := psutil.Process(process.pid).children(recursive=True)) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    assert output_of(process) == "The script goes on.\n"
    assert not descendants[0].is_running()


def test_numpys_numbers_serve_and_a_dict_of_splits_is_refused():
    import datasets
    import numpy as np

    assert "#SBATCH --nodes=3" in megarl.submit(MINIMAL, slurm={"nodes": np.int64(3)}, dry_run=True)
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list([{"prompt": "a"}]))
    with pytest.raises(megarl.UserError, match=r"data\.train has the splits train\. Give one"):
        megarl.train(MINIMAL, data={"train": splits})


def test_report_returns_its_page_and_convert_refuses_a_full_folder():
    stored = Path(__file__).parent / "stored" / "version-1"
    assert "<html" in megarl.report(stored / "run", "-page.html").read_text()
    with pytest.raises(megarl.UserError, match="already exists"):
        megarl.convert(stored / "model", stored / "run", to="megatron")


@pytest.mark.slow
def test_verls_and_trls_files_train_unchanged_from_one_script_under_torchrun(models):
    import datasets

    chats = [[{"role": "user", "content": text}] for text in ("a bad", "cafe", "egg")]
    truth = {"style": "rule", "ground_truth": "a"}
    verl_rows = [
        {"data_source": "letters", "prompt": chat, "reward_model": truth, "extra_info": {"index": index}}
        for index, chat in enumerate(chats)
    ]
    datasets.Dataset.from_list(verl_rows).to_parquet("train.parquet")
    datasets.Dataset.from_dict({"prompt": chats, "letter": list("abc")}).save_to_disk("letters")
    Path("reward.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return {'score': solution_str.count(ground_truth), 'acc': extra_info['index'] < 3}"
    )
    source = f"""
        import json, os, megarl

        def count(completions, letter, **kwargs):
            return [messages[0]["content"].count(one) for messages, one in zip(completions, letter)]

        async def step(completions, trainer_state, **kwargs):
            return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

        if __name__ == "__main__":
            config = dict(model={{"path": "{models}/llama"}}, rollout={SMALL}, run={{"steps": 2}})
            compute_score = {{"function": "reward.py"}}
            verl = megarl.train(config, "data.train=train.parquet", rewards=compute_score)
            trl = megarl.train(config, "data.train=letters", "run.dir=trl", rewards=[count, step])
            figures = megarl.evaluate(config, "data.eval=letters", model={{"path": trl.model}}, rewards=count)
            with open(os.environ["RANK"], "w") as file:
                json.dump([verl.metrics, trl.metrics, figures], file)
    """
    output = output_of(process := script(source, *TORCHRUN))
    assert process.returncode == 0, output
    assert Path("0").read_text() == Path("1").read_text()
    verl, trl, figures = json.loads(Path("0").read_text())
    assert [line["reward/compute_score/acc/mean"] for line in verl] == [1, 1]
    assert [line["reward/step/mean"] for line in trl] == [0, 0.5]
    assert all(any(line["grad_norm"] > 0 for line in lines) for lines in (verl, trl))
    assert figures["tasks"] == 3 and figures["reward/mean"] == figures["reward/count/mean"] > 0
