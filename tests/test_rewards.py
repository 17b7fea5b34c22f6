import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from megarl.config.code_reward import CodeRewardConfig
from megarl.config.rewards import FormatRewardConfig, MathRewardConfig, PythonRewardConfig
from megarl.config.sandbox import SandboxConfig
from megarl.data.code_sets import code_problem
from megarl.data.rows import read_rows
from megarl.errors import UserError
from megarl.records import Draw, Group, Rollout, Task
from megarl.rewards.answers import final_answer
from megarl.rewards.equality import are_equal
from megarl.rewards.grader import Grader
from megarl.rewards.overlong import add_overlong_penalty

LOCAL = SandboxConfig(runtime="local", workers=1)


def group_of(*texts, prompt="p", thinking=False, **columns):
    problem = code_problem(columns)
    task = Task(
        0,
        "rows.jsonl, line 7",
        prompt,
        [1],
        columns,
        problem and problem.suite,
        columns.get("answer"),
        [],
        thinking,
    )
    return Group(Draw(0, task, 0), [Rollout([5, 6], [0.0, 0.0], [0, 0], "stop", text) for text in texts])


@pytest.fixture
def grader_with(tmp_path):
    """A grader with the function `score` from the given source, after any other rewards."""
    with ExitStack() as cleanup:

        def grader_with(source, *others, **options):
            (tmp_path / "mine.py").write_text(textwrap.dedent(source))
            config = PythonRewardConfig(function=f"{tmp_path / 'mine.py'}:score", **options)
            return cleanup.enter_context(closing(Grader([*others, config], LOCAL, 1)))

        yield grader_with


def rewards(grader, group):
    return [rollout.reward for rollout in grader.submit(group)().rollouts]


def test_a_trl_function_gets_lists_and_every_column(grader_with):
    grader = grader_with("""
        def score(prompts, completions, completion_ids, level, **others):
            assert completion_ids == [[5, 6]] * 2 and others["topic"] == ["x", "x"]
            if isinstance(prompts[0], list):
                completions = [messages[0]["content"] for messages in completions]
            return [len(text) * factor for text, factor in zip(completions, level)]
    """)
    for prompt in ("p", [{"role": "user", "content": "p"}]):
        assert rewards(grader, group_of("a", "abc", prompt=prompt, level=2, topic="x")) == [2, 6]


def test_a_verl_function_gets_one_solution_and_may_be_async(grader_with):
    grader = grader_with("""
        async def score(data_source, solution_str, ground_truth, extra_info=None):
            assert data_source == "set" and extra_info["split"] == "train"
            return {"score": 1.0, "pred": "4"} if solution_str == ground_truth else 0
    """)
    columns = {"data_source": "set", "reward_model": {"ground_truth": "4"}, "extra_info": {"split": "train"}}
    assert rewards(grader, group_of("4", "5", **columns)) == [1, 0]


def test_rewards_sum_by_weight_where_they_apply(grader_with):
    source = "def score(completions): return [None if 'skip' in text else 1 for text in completions]"
    grader = grader_with(source, CodeRewardConfig(weight=2), weight=0.25)
    right, wrong = "def f(): return 1", "def f(): return 2"
    assert rewards(grader, group_of(right, wrong, right + " # skip", test_list=["assert f() == 1"])) == [
        2.25,
        0.25,
        2,
    ]
    assert rewards(grader, group_of("no tests", "skip")) == [0.25, None]


def test_feedback_says_why_tests_failed_in_few_words_that_do_not_vary():
    bodies = ["return 1", "return 2", "raise ValueError(f)", "raise ValueError('x' * 9999)"]
    group = group_of(*(f"def f(): {body}" for body in bodies), test_list=["assert f() == 1"])
    with closing(Grader([CodeRewardConfig()], LOCAL, 1)) as grader:
        right, wrong, addressed, wordy = (rollout.feedback for rollout in grader.submit(group)().rollouts)
    assert right == {}
    assert wrong == {"code": "test 1: assert f() == 1"}
    assert addressed == {"code": "test 1: ValueError: <function f>"}
    assert 100 < len(wordy["code"]) <= 400


def test_code_is_no_answer_inside_a_think_block_that_the_chat_template_opened():
    chat, code = [{"role": "user", "content": "p"}], "```python\ndef f(): return 1\n```"
    group = group_of(code, f"Hm.</think>{code}", prompt=chat, thinking=True, test_list=["assert f() == 1"])
    with closing(Grader([CodeRewardConfig()], LOCAL, 1)) as grader:
        assert rewards(grader, group) == [0, 1]


def test_a_dense_reward_keeps_its_tokens_and_adds_its_sum(grader_with):
    grader = grader_with(
        "def score(completions): return [[1, 2], 5]", FormatRewardConfig(tags="answer"), weight=0.5
    )
    dense, plain = grader.submit(group_of("<answer>1</answer>", ""))().rollouts
    assert (dense.reward, dense.token_rewards) == (2.5, [0.5, 1.0])
    assert (plain.reward, plain.token_rewards) == (2.5, None)


@pytest.mark.parametrize(("length", "penalty"), [(1, 0), (80, 0), (90, -0.5), (100, -1)])
def test_the_overlong_penalty(length, penalty):
    group = Group(None, [Rollout([0] * length, [], [], "stop", reward=reward) for reward in (1.0, None)])
    add_overlong_penalty([group], 100, 0.2)
    assert [rollout.reward for rollout in group.rollouts] == [1 + penalty, None]


@pytest.mark.parametrize(
    ("tags", "thinking", "text", "reward"),
    [
        ("think_answer", False, "<think>a</think>\n<answer> 4 </answer>\n", 1),
        ("think_answer", True, "a</think><answer>4</answer>", 1),
        ("think_answer", False, "a</think><answer>4</answer>", 0),
        ("think_answer", False, "<think></think><answer>4</answer>", 0),
        ("think_answer", False, "<think>a</think><answer>4</answer><answer>5</answer>", 0),
        ("think_answer", False, "<think>a</think><answer>4</answer> or 5", 0),
        ("think", False, "<think>a</think> 4", 1),
        ("think", False, "<think>a", 0),
        ("answer", False, "So <answer>4</answer>", 1),
    ],
)
def test_the_format_reward(tags, thinking, text, reward):
    grader = Grader([FormatRewardConfig(tags=tags)], LOCAL, 1)
    assert rewards(grader, group_of(text, thinking=thinking)) == [reward]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"\boxed{1} or rather \boxed{\frac{2}{3}}. #### 4", r"\frac{2}{3}"),
        (r"\boxed{\{1, 2\}} and \boxed{3", r"\{1, 2\}"),
        ("#### Step 1\nThe answer is 3.\n#### 1,200\n", "1,200"),
        ("<answer>\n7\n</answer>", "7"),
        ("The final answer is $3.5$. I hope so.", "$3.5$"),
        ("**Answer:** 12", "12"),
        ("The answer is 72. Wait, no, the answer is 71.", "71"),
        ("Final Answer: The final answer is $72$. I hope it is correct.", "$72$"),
        ("#### Step 1: add\n48+24\n#### 2. Check it\nThe answer is **72** clips.", "72 clips"),
        ("<answer>72</answer>\n#### Check", "72"),
        ("#### Final Answer\n72", "72"),
        ("### Final Answer\n\\[\n72\n\\]", "72"),
        ("#### 72\nI hope that helps.", "72"),
        ("#### yes", "yes"),
        ("It could be 12.", None),
        (r"\boxed{}", None),
    ],
)
def test_finding_the_final_answer(text, answer):
    assert final_answer(text) == answer


@pytest.mark.parametrize(
    ("expected", "answer", "equal"),
    [
        ("2", "2", True),
        ("1,200", "1200.0", True),
        ("18", r"\$18", True),
        ("18", "$18", True),
        ("72", "72 clips", True),
        ("0.5", r"$\frac{1}{2}$", True),
        (r"\frac13", "0.3333333", True),
        (r"2\sqrt{2}", r"\sqrt{8}", True),
        ("(x+1)^2", "x^2+2x+1", True),
        ("50", r"50\%", True),
        ("0", "0.0", True),
        ("72", "72 Clips in April and May", True),
        ("10000", r"10\,000", True),
        ("1e-07", "10^{-7}", True),
        ("4.5e33", r"4.5\times10^{33}", True),
        ("C", r"\textbf{(C) } 12", True),
        (r"\text{(C)}", "C", True),
        (r"(-\infty,3]", r"x \le 3", True),
        (r"\text{Evelyn}", "evelyn", True),
        (r"4:30 \text{ p.m.}", "4:30 PM", True),
        ("52_8", "52_{8}", True),
        (r"\infty", r"\infty + 0.5", True),
        ("1, 2", r"2 \text{ and } 1", True),
        ("13", r"12\,001", False),
        ("72", r"72 \text{ million}", False),
        ("72", "72 minus one", False),
        ("72", "72} 71", False),
        ("A", r"A \text{ or B}", False),
        ("A", "A) or B)", False),
        ("52_8", "52_9", False),
        ("4:30", "2:15", False),
        ("listen", "silent", False),
        ("2", "3", False),
        ("3", "3 million", False),
        ("3", "3 apples or four", False),
        ("2", "1, 2", False),
        ("2^{-50}", "2^{-51}", False),
        ("(1, 2^{-60})", "(1, 2^{-61})", False),
        ("0.0000001", "0.0000002", False),
        ("0", "0.0000001", False),
        ("2", "}{", False),
    ],
)
def test_math_equality_off_the_main_thread(expected, answer, equal):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(are_equal, expected, answer).result() is equal


def test_the_math_reward():
    texts = [
        r"\boxed{120}, so \boxed{120}",
        "#### 121",
        r"<think>\boxed{120}</think> Hm.",
        r"\boxed{9^{9^{9^9}}}",
    ]
    with closing(Grader([MathRewardConfig(timeout=3)], LOCAL, 1)) as grader:
        rollouts = grader.submit(group_of(*texts, answer="120"))().rollouts
    assert [rollout.reward for rollout in rollouts] == [1, 0, 0, None]
    assert [r.statuses["math"] for r in rollouts] == ["passed", "wrong_answer", "no_answer", "past_deadline"]


def test_a_call_past_its_deadline_masks_its_rollout_and_is_counted(grader_with):
    source = "def score(solution_str):\n    while 'hang' in solution_str: pass\n    return 1"
    grader = grader_with(source, CodeRewardConfig(), timeout=2)
    group = group_of("def f(): return 1 # hang", "def f(): return 1", test_list=["assert f() == 1"])
    assert rewards(grader, group) == [None, 2]
    assert group.rollouts[0].statuses["score"] == "past_deadline"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(completions): 1 / 0", r"(?s)rows.jsonl, line 7.*mine.py\", line 1.*ZeroDivisionError"),
        ("def score(completions): raise TimeoutError", "TimeoutError"),
        ("def score(completions): return [1]", "a list of 2 numbers"),
        ("def score(completions): return [1, float('inf')]", "returned inf"),
        ("def score(solution_str): return float('nan')", "returned nan"),
        ("def score(solution_str): return [1, 2, 3]", "3 values for a completion of 2 tokens"),
        ("def score(solution_str): return '1'", "returned '1'"),
        ("def score(solution_str): return {'acc': 1}", "without `score`"),
        ("def score(completions, answer): pass", "missing 1 required positional argument: 'answer'"),
        ("import os\ndef score(completions): os._exit(3)", "failed on rows.jsonl, line 7"),
        ("def other(): pass", "has no function score"),
        ("import absent_module", "No module named 'absent_module'"),
    ],
)
def test_a_faulty_function_stops_the_run_with_the_cause(grader_with, source, message):
    with pytest.raises(UserError, match=message):
        rewards(grader_with(source), group_of("a", "b"))


def test_the_quickstarts_tasks_can_be_solved_and_are_really_held_out():
    train, held_out = (
        [row.columns for row in read_rows(f"packaged:quickstart-{split}.jsonl")]
        for split in ("train", "eval")
    )
    bodies = [{row["code"].partition("(")[2] for row in rows} for rows in (train, held_out)]
    assert not bodies[0] & bodies[1]
    with closing(Grader([CodeRewardConfig()], LOCAL, 1)) as grader:
        for row in train + held_out:
            constant = row["code"].partition("return")[0] + "return True"
            assert rewards(grader, group_of(row["code"], constant, test_list=row["test_list"])) == [1, 0], row
