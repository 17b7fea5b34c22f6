"""What functions that were written for TRL or verl rely on."""

import json
import subprocess
import sys
import textwrap
from contextlib import closing, suppress

import psutil
import pytest

from megarl.config.rewards import PythonRewardConfig
from megarl.errors import UserError
from megarl.rewards.grader import Grader
from megarl.rewards.results import Log
from megarl.rollout.collector import tally_groups
from megarl.tracking.tally import Tally
from tests.test_rewards import LOCAL, grader_with, group_of, rewards  # noqa: F401

# ruff: noqa: F811


def graded(grader, *groups):
    return [rollout for wait in list(map(grader.submit, groups)) for rollout in wait().rollouts]


def metrics_of(group):
    tally_groups([group], tally := Tally())
    return Tally.merge([tally.settled()])


def test_a_trl_function_sees_the_runs_progress_and_can_log(tmp_path):
    source = """
        def score(completions, trainer_state, **kwargs):
            kwargs["log_metric"]("share", 1)
            kwargs["log_metric"]("share", 2)
            kwargs["log_extra"]("upper", [text.upper() for text in completions])
            progress = trainer_state.global_step / trainer_state.max_steps
            return iter([progress, trainer_state.epoch, float("nan")])
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    group = group_of("a", "b", "c")
    group.rollouts[1].versions = [1, 2]
    config = PythonRewardConfig(function=f"{tmp_path}/mine.py:score")
    with closing(Grader([config], LOCAL, 1, steps=8, epochs=3)) as grader:
        assert rewards(grader, group) == [0.25, 0.75, None]
    assert group.rollouts[1].extras == {"score/share": 1.5, "score/upper": "B"}
    assert metrics_of(group)["reward/score/share/mean"] == 1.5


def test_a_column_can_be_logged_in_pieces():
    log = Log(2)
    log.log_extra("word", ["a"])
    log.log_extra("word", ["b"])
    assert log.extras == [{"word": "a"}, {"word": "b"}]


def test_the_other_keys_of_verls_dict_are_recorded_and_change_nothing(grader_with):
    source = """
        def score(data_source, solution_str, ground_truth, extra_info, scale, **kwargs):
            assert extra_info == {"split": "a", "num_turns": 2, "rollout_reward_scores": {}} and not kwargs
            return {"score": scale * (solution_str == ground_truth), "acc": solution_str == "5",
                    "pred": {4}, "mean": 7, "odd": float("nan")}
    """
    group = group_of("4", "5", answer="4", extra_info={"split": "a"})
    right, wrong = graded(grader_with(source, options={"scale": 2}), group)
    assert (right.reward, right.passed, wrong.reward, wrong.passed) == (2, True, 0, False)
    assert json.loads(json.dumps(right.extras)) == {
        "score/acc": 0, "score/pred": "{4}", "score/mean": 7, "score/odd": None
    }  # fmt: skip
    named = {name: value for name, value in metrics_of(group).items() if name.startswith("reward/score")}
    assert named == {"reward/score/mean": 1, "reward/score/acc/mean": 0.5, "reward/score/mean/mean": 7}


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (
            """
            def score(data_sources, solution_strs, ground_truths, extra_infos):
                return [{"score": len(text) * int(by)} for text, by in zip(solution_strs, ground_truths)]
            """,
            {},
        ),
        ("def score(task, text, truth, info): return len(text) * int(truth)", {"signature": "verl"}),
        (
            "def score(by): return lambda completions, **_: [by * len(text) for text in completions]",
            {"options": {"by": 3}},
        ),
        (
            """
            class score:
                def __init__(self, by=3): self.by = by
                async def __call__(self, solution_str): return self.by * len(solution_str)
            """,
            {"workers": 2},
        ),
        (
            """
            import asyncio, functools
            async def inner(text, by): return by * len(text)
            def outer(by, solution_str): return asyncio.run(inner(solution_str, by))
            score = functools.partial(outer, 3)
            """,
            {},
        ),
    ],
    ids=["batch", "positional", "factory", "class", "partial"],
)
def test_other_shapes_of_function(grader_with, source, settings):
    assert rewards(grader_with(source, **settings), group_of("a", "ab", answer="3")) == [3, 6]


def test_an_option_that_the_function_lacks_is_refused(grader_with):
    with pytest.raises(UserError, match="has no parameter sacle"):
        grader_with("def score(solution_str, scale=1): pass", options={"sacle": 2})


def test_a_file_alone_means_compute_score():
    assert PythonRewardConfig(function="a/mine.py").function == "a/mine.py:compute_score"


def test_modules_packages_and_files_with_a_taken_name_all_load(tmp_path):
    (package := tmp_path / "deep" / "pack").mkdir(parents=True)
    files = {
        package / "__init__.py": "",
        package / "base.py": "VALUE = 1",
        package / "mine.py": "from .base import VALUE\ndef f(): return VALUE",
        package.parent / "colorsys.py": "import colorsys\ndef f(): return colorsys.ONE_THIRD * 6",
        tmp_path / "here.py": "def f(): return 3",
    }
    for path, text in files.items():
        path.write_text(text)
    check = """
        import pickle
        from megarl.user_code import load_function
        names = "deep/pack/mine.py:f", "deep/colorsys.py:f", "here:f"
        assert [pickle.loads(pickle.dumps(load_function(name)))() for name in names] == [1, 2, 3]
        assert load_function("os.path:basename")("a/b") == "b"
    """
    subprocess.run([sys.executable, "-P", "-c", textwrap.dedent(check)], cwd=tmp_path, check=True)


def test_a_function_may_use_alarms_and_children_which_end_at_its_deadline(grader_with, tmp_path):
    source = f"""
        import multiprocessing, pathlib, signal, time

        class Late(BaseException): pass

        def ring(*_): raise Late

        def score(solution_str):
            child = multiprocessing.Process(target=lambda: time.sleep(60))
            child.start()
            if solution_str == "hang":
                pathlib.Path("{tmp_path}/pid").write_text(str(child.pid))
                child.join()
            child.terminate()
            signal.signal(signal.SIGALRM, ring)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            try:
                time.sleep(60)
            except Late:
                if solution_str == "raise": raise
                return 1
    """
    grader = grader_with(source, timeout=1)
    assert rewards(grader, group_of("a", "hang")) == [1, None]
    with pytest.raises(UserError, match=r"(?s)rows.jsonl, line 7.*in ring.*Late"):
        rewards(grader, group_of("raise"))
    with suppress(psutil.NoSuchProcess):  # by now a new worker has started, so the child had time to end
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


def test_async_calls_overlap_up_to_the_limit_and_each_has_its_own_fate(grader_with):
    source = """
        import asyncio, time
        meeting, inside, most = asyncio.Barrier(4), 0, 0

        async def score(solution_str):
            global inside, most
            if solution_str == "meet":
                most = max(most, inside := inside + 1)
                await meeting.wait()
                await asyncio.sleep(0.1)
                inside -= 1
                return most
            await asyncio.sleep(60 * (solution_str == "wait"))
            time.sleep(60 * (solution_str == "block"))
            return 1 / len(solution_str)
    """
    grader = grader_with(source, timeout=1, max_concurrent=4)
    assert [r.reward for r in graded(grader, *(group_of("meet", "meet") for _ in range(4)))] == [4] * 8
    with pytest.raises(UserError, match=r"(?s)rows.jsonl, line 7.*mine.py.*ZeroDivisionError"):
        rewards(grader, group_of(""))
    assert rewards(grader, group_of("wait", "a")) == [None, 1]
    assert rewards(grader, group_of("a", "block", "ab")) == [1, None, 0.5]


def test_a_file_that_ends_its_process_as_it_loads_is_the_users_error(grader_with):
    with pytest.raises(UserError, match="failed to load"):
        grader_with("import os\nos._exit(1)")


def test_a_verl_function_with_other_names_may_also_take_any_keyword(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def score(a, text, b, info, **kwargs):\n    return len(text) * info['n']"
    )
    group = group_of("a", "bb", n=2, extra_info=None)
    config = PythonRewardConfig(function=f"{tmp_path}/mine.py:score", signature="verl")
    with closing(Grader([config], LOCAL, 1)) as grader:
        assert rewards(grader, group) == [2, 4]
    with (
        closing(Grader([PythonRewardConfig(function=config.function)], LOCAL, 1)) as grader,
        pytest.raises(UserError, match=r"With `signature: trl`, a function can have n, .*completions"),
    ):
        rewards(grader, group)
