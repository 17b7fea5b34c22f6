"""Pipelines on a real desk, tokenizer and sandbox, with an engine that says what it is told to."""

import itertools
import json
import re
import time
from contextlib import closing

import pytest
import tokenizers
import transformers

from megarl.config.code_reward import CodeRewardConfig
from megarl.config.reader import read_config
from megarl.config.rewards import PythonRewardConfig
from megarl.config.sandbox import SandboxConfig
from megarl.config.schema import RolloutConfig
from megarl.data.rows import Row
from megarl.data.tasks import TaskMaker
from megarl.data.tokenizer import Tokenizer
from megarl.errors import UserError
from megarl.pipelines.loading import Pipeline
from megarl.pipelines.python_tool import tool_calls
from megarl.pipelines.repair import public_tests
from megarl.records import Completion, Draw, Sample, Task
from megarl.rewards.grader import Grader
from megarl.rollout.desk import Desk, Station
from megarl.rollout.engine import Sampling
from megarl.sandbox import Suite

TEMPLATE = (
    "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "<|start|>assistant\n{{ '' }}"
)
ROW = {"question": "Double it.", "test_list": ["assert f(1) == 2", "assert f(4321) == 8642"]}
LOCAL = SandboxConfig(runtime="local", workers=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tokenizer with a token for each byte."""
    folder = tmp_path_factory.mktemp("bytes")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>"]})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def grader():
    with closing(Grader([CodeRewardConfig()], LOCAL, 1)) as grader:
        yield grader


class Actor:
    def __init__(self, tokenizer, script):
        self._tokenizer, self._script = tokenizer, iter(script)

    def from_first_rank(self, message):
        return message

    def step(self, requests):
        return {request.key: self._answer(request.sampling.max_new_tokens) for request in requests}

    def _answer(self, limit):
        ids = self._tokenizer.encode_completion(next(self._script))[:limit]
        reason = "stop" if ids[-1] in self._tokenizer.stop_ids else "length"
        return Completion(ids, [-1.0] * len(ids), [0] * len(ids), reason)


@pytest.fixture
def play(folder, grader, tmp_path):
    """Returns the graded rollout, and its whole text after the prompt with what carries no loss in [ ]."""

    def play(name, script, room=600, patience=1, **options):
        if "async def" in name or name.startswith("def"):
            (tmp_path / "mine.py").write_text(name)
            name = f"{tmp_path}/mine.py:mine"
        pipeline = Pipeline(RolloutConfig(pipeline=name, pipeline_options=options))
        tokenizer = Tokenizer(folder, pipeline.tools)
        task = TaskMaker(tokenizer, 9999 + room, room, {"code"}).task(0, Row("rows.jsonl, line 1", ROW))
        station = Station(Actor(tokenizer, script), tokenizer, pipeline, grader)
        desk = Desk(station, Sampling(1, 1, None, room), 1, patience)
        desk.start(draw := Draw(0, task, 0), {})
        desk.advance(None)
        (rollout,) = desk.hand_in([0])[0]().rollouts
        sample, text, decode = (
            Sample.of(draw, rollout.completion_ids, rollout.inserted),
            "",
            tokenizer._tokenizer.decode,
        )
        start = len(task.prompt_ids)
        for trained, run in itertools.groupby(
            zip(sample.ids[start:], sample.loss_mask[start:], strict=True), lambda p: p[1]
        ):
            piece = decode([int(token) for token, _ in run])
            text += piece if trained else f"[{piece}]"
        return rollout, text, decode(task.prompt_ids)

    return play


def code(body):
    return f"```python\ndef f(x): return {body}\n```"


def test_repair_shows_the_public_failure_and_grades_the_last_attempt(play):
    rollout, text, _ = play("repair", [code("x"), code("2 * x")])
    first, feedback, second = re.fullmatch(r"(.*?)\[(.*)\](.*)", text, re.DOTALL).groups()
    assert (first, second) == (code("x") + "<|end|>", code("2 * x") + "<|end|>")
    assert feedback.startswith("\n<|start|>user\nThat fails on the examples: wrong answer")
    assert feedback.endswith("<|end|>\n<|start|>assistant\n") and "4321" not in feedback
    assert (rollout.text, rollout.reward) == (code("2 * x"), 1)


def test_repair_says_nothing_when_only_a_hidden_test_fails(play):
    rollout, text, _ = play("repair", [code("x + 1")], attempts=3)
    assert (text, rollout.reward) == (code("x + 1") + "<|end|>", 0)


def test_a_turn_that_was_cut_short_is_closed_by_the_template(play):
    _, text, _ = play("repair", ["x" * 99, code("2 * x")], tokens_per_attempt=50)
    assert text.startswith("x" * 50 + "[<|end|>\n<|start|>user\n")


def test_feedback_that_leaves_no_room_is_dropped_and_counts_as_truncation(play):
    rollout, text, _ = play("repair", [code("x")], room=80)
    assert (text, rollout.text, rollout.finish_reason) == (code("x") + "<|end|>", code("x"), "length")


@pytest.mark.parametrize(
    ("suite", "prompt", "public"),
    [
        (Suite.stdio([("1 2\n", "3\n"), ("40 2\n", "42\n"), ("1\n", "2\n")]), "Input\n1 2\n\nOutput\n3", 1),
        (Suite.stdio([("7", "YES"), ("1", "NO")]), "1 <= n. YES or NO?\nInput\n7\nOutput\nYES", 1),
        (Suite.calls("f", [([0], [0]), ([1], [1])]), "Fibonacci, for 0 <= n <= 10, from 1.", 0),
        (Suite.calls("f", [(["aba"], [True]), (["a"], [True])]), "f('aba') returns True", 1),
        (Suite.stdio([("7\n", "49\n")]), "Square 7.", 0),
        (
            Suite.calls("f", [([[1, 2], "a"], [True]), ([[3], "b"], [False])]),
            'n = [1,2], s = "a"\nOutput: true',
            1,
        ),
    ],
)
def test_a_test_is_public_if_the_prompt_shows_it_and_all_before_it(suite, prompt, public):
    found = public_tests(Task(0, "", prompt, [], {}, suite))
    assert (found.tests if found else ()) == suite.tests[:public]


def call(source, name="python"):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'code': source}})}</tool_call>"


def test_the_python_tool_runs_each_call_in_the_sandbox(play):
    calls = call("print(6 * 7)") + call("print('<|e' + 'nd|>'); 1 / 0") + call("", name="shell")
    rollout, text, prompt = play("python_tool", [calls, code("2 * x")])
    assert '"name": "python"' in prompt and rollout.reward == 1
    assert text == (
        f"{calls}<|end|>[\n<|start|>tool\n42\n<|end|>\n"
        "<|start|>tool\n<\u200b|end|>\nruntime_error: ZeroDivisionError: division by zero<|end|>\n"
        '<|start|>tool\nThe only tool is "python", and it takes a string named "code".<|end|>\n'
        f"<|start|>assistant\n]{code('2 * x')}<|end|>"
    )


def test_tool_calls_are_found_in_both_spellings_and_not_in_reasoning_or_in_each_other():
    llama, inner = {"name": "python", "parameters": {"code": "1"}}, {"name": "x", "arguments": {}}
    nested = {"name": "python", "arguments": inner}
    text = f'<think>{call("draft")}</think>{json.dumps(llama)} {{"name": oops}} {json.dumps(nested)}'
    assert list(tool_calls(text + '{"name": "Ada"}')) == [llama, nested]


def test_options_from_a_config_arrive_as_numbers_unless_text_is_expected(tmp_path):
    (tmp_path / "mine.py").write_text("async def mine(episode, phrase='', **rest): pass")
    options = "{phrase: 12, turns: 3, deep: [{rate: 1e-3, on: true}], name: x, none: null}"
    settings = [f"rollout.pipeline={tmp_path}/mine.py:mine", f"rollout.pipeline_options={options}"]
    expected = {"phrase": "12", "turns": 3, "deep": [{"rate": 0.001, "on": True}], "name": "x", "none": None}
    assert Pipeline(read_config("quickstart", settings).rollout)._options == expected


def test_a_template_without_tools_is_refused(models):
    with pytest.raises(UserError, match="does not list tools"):
        Tokenizer(models / "llama", Pipeline(RolloutConfig(pipeline="python_tool")).tools)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (["<think>" + "h" * 50, "42"], "<think>" + "h" * 13 + "[ Stop.</think>]42<|end|>"),
        (["<think></think>" + "a" * 50, "b"], "<think></think>aaaaab<|end|>"),
        (["<think></think>42"], "<think></think>42<|end|>"),
    ],
)
def test_the_thinking_budget_interrupts_only_reasoning_that_is_over_it(play, script, expected):
    rollout, text, _ = play("thinking_budget", script, budget=20, closing=" Stop.</think>")
    assert text == expected and rollout.text == re.sub(r"[][]|<\|end\|>", "", expected)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("repiar", "must be repair, python_tool, thinking_budget or file.py:function"),
        ("def mine(episode): pass", "async def"),
        ("async def mine(episode, depth): pass", "pipeline_options do not fit .* 'depth'"),
        ("async def mine(episode): pass", "no generated token"),
        ("async def mine(episode): return await episode.generate()", "must return nothing, an episode"),
        ("async def mine(episode): 1 / 0", r"(?s)rows.jsonl.*mine.py.*ZeroDivisionError"),
        (
            "import asyncio\nasync def mine(e): await asyncio.gather(e.generate(), e.generate())",
            "branch to do",
        ),
        ("import asyncio\nasync def mine(e): await asyncio.sleep(99)", "neither generated nor ended"),
    ],
)
def test_a_faulty_pipeline_is_explained(play, source, message):
    with pytest.raises(UserError, match=message):
        play(source, "ab", patience=0.001)


def test_a_cancelled_generation_leaves_no_tokens_and_time_stands_still_between_steps(
    folder, grader, tmp_path
):
    (tmp_path / "mine.py").write_text("""
import asyncio
async def mine(episode):
    first = asyncio.ensure_future(episode.generate())
    await asyncio.sleep(0.05)
    first.cancel()
    await asyncio.wait([first])
    await asyncio.wait_for(episode.generate(), 0.5)
""")
    tokenizer, queue = Tokenizer(folder), []

    class Late(Actor):
        is_held = True

        def step(self, requests):
            queue.extend(requests)
            return {} if self.is_held else super().step([queue.pop(0)] if queue else [])

        def interrupt(self):
            return {}

    engine = Late(tokenizer, ["lost", "kept"])
    pipeline = Pipeline(RolloutConfig(pipeline=f"{tmp_path}/mine.py:mine"))
    desk = Desk(Station(engine, tokenizer, pipeline, grader), Sampling(1, 1, None, 9), 1, 1)
    desk.start(Draw(0, Task(0, "", "a", [1], {}), 0), {})
    while len(queue) < 2:
        desk.advance(1)
    desk.pause()
    time.sleep(0.6)
    engine.is_held = False
    desk.advance(None)
    assert desk.hand_in([0])[0]().rollouts[0].text == "kept"


def test_a_group_is_graded_while_the_next_is_sampled(folder, tmp_path):
    mark, tokenizer = tmp_path / "graded", Tokenizer(folder)
    (tmp_path / "r.py").write_text(f"def score(completions):\n open({str(mark)!r}, 'w').close()\n return [1]")
    queue, deadline = [], time.monotonic() + 60

    class Patient(Actor):
        def step(self, requests):
            queue.extend(requests)
            assert time.monotonic() < deadline
            return super().step([queue.pop(0)] if queue and (requests or mark.exists()) else [])

    with closing(Grader([PythonRewardConfig(function=f"{tmp_path}/r.py:score")], LOCAL, 1)) as grader:
        station = Station(Patient(tokenizer, "ab"), tokenizer, Pipeline(RolloutConfig()), grader)
        desk = Desk(station, Sampling(1, 1, None, 9), 1, 1)
        for number in range(2):
            desk.start(Draw(number, Task(0, "", "a", [1], {}), 0), {})
        desk.advance(None)
        assert [wait().rollouts[0].reward for wait in desk.hand_in([0, 1])] == [1, 1]


def test_a_program_runs_while_the_rest_of_its_group_is_sampled(folder, grader):
    tokenizer, queue, deadline = Tokenizer(folder), [], time.monotonic() + 60
    graded = grader.sandbox().graded
    before = graded.total()

    class LastFirst(Actor):
        def step(self, requests):
            queue.extend(requests)
            assert time.monotonic() < deadline
            return super().step([queue.pop()] if queue and (requests or graded.total() > before) else [])

    engine = LastFirst(tokenizer, [code("x + x + 0"), code("x + 1 + 0")])
    desk = Desk(Station(engine, tokenizer, Pipeline(RolloutConfig()), grader), Sampling(1, 1, None, 99), 2, 1)
    desk.start(Draw(0, TaskMaker(tokenizer, 9999, 99, {"code"}).task(0, Row("line 1", ROW)), 0), {})
    desk.advance(None)
    assert [rollout.reward for rollout in desk.hand_in([0])[0]().rollouts] == [0, 1]
