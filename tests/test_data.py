"""From rows to tasks."""

import json
import shutil

import pytest
import tokenizers
import transformers

from megarl.config.reader import read_overrides
from megarl.config.schema import Config
from megarl.data.columns import ground_truth
from megarl.data.run_data import rewards_for
from megarl.data.tokenizer import Tokenizer
from megarl.errors import UserError
from tests import tiny
from tests.reading import read_data, saved

A, B, AB = (tiny.VOCABULARY.index(token) for token in ("a", "b", "ab"))
TESTS = {"test_list": ["assert f() == 1"]}


@pytest.fixture(scope="module")
def tokenizer(models):
    return Tokenizer(models / "llama")


@pytest.fixture
def read(tmp_path, tokenizer):
    return lambda content, *rest, **keys: read_data(
        tokenizer, saved(tmp_path / "rows.jsonl", content), *rest, **keys
    )


@pytest.fixture
def read_with_template(models, tmp_path):
    """The template shows each role, each field of a message beyond the usual two, and `mood`."""
    folder = shutil.copytree(models / "llama", tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ {'system': 'd', 'user': 'e', 'assistant': 'f'}[m.role] }}"
        "{{ 'h' * (m | length - 2) }}{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}f{{ 'g' if mood is false }}{% endif %}"
    )

    def read(name, rows, **data):
        tokenizer = Tokenizer(folder, None, data.get("chat_template_kwargs"))
        result = read_data(tokenizer, saved(tmp_path / name, rows), **data)
        return [tokenizer.spell(task.prompt_ids) for task in result.tasks], result

    return read


@pytest.mark.parametrize("prompt", ["b", "<s>b", [{"role": "user", "content": "b"}]])
def test_a_prompt_has_one_bos(tokenizer, prompt):
    assert tokenizer.encode(prompt)[:2] == [tiny.BOS, B]


def test_end_ids_come_from_every_file(tokenizer):
    assert tokenizer.stop_ids == {tiny.EOS, tiny.END_OF_TURN}


def test_text_has_no_special_or_unknown_ids(tokenizer):
    assert tokenizer.decode([tiny.BOS, AB], [A, tiny.VOCAB_SIZE - 1, B, tiny.EOS]) == "ab"


def test_think_tags_stay_in_the_text_even_if_they_are_special(models, tmp_path):
    thinker = transformers.AutoTokenizer.from_pretrained(models / "llama")
    thinker.add_tokens(["<think>", "</think>"], special_tokens=True)
    thinker.save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    prompt = tokenizer.encode("a<think>")
    assert tokenizer.starts_thinking(prompt)
    assert tokenizer.decode(prompt, tokenizer.encode_completion("c</think>d")) == "c</think>d"


def test_a_sentencepiece_completion_keeps_its_leading_space(tmp_path):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁def": 0, "▁pass": 1}, unk_token="▁def"))
    core.decoder = tokenizers.decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    assert Tokenizer(tmp_path).decode([0], [1]) == " pass"


def test_a_prompt_is_used_as_written_and_a_statement_becomes_a_chat(read):
    written, asked, coded = read([{"prompt": "a"}, {"question": "b"}, {"text": "c", **TESTS}]).tasks
    assert (written.prompt, written.prompt_ids) == ("a", [tiny.BOS, A])
    assert (asked.prompt, asked.prompt_ids) == (
        [{"role": "user", "content": "b"}],
        [tiny.BOS, B, tiny.END_OF_TURN],
    )
    assert "`f`" in coded.prompt[0]["content"]
    assert written.columns == {"prompt": "a", "question": None, "text": None, "test_list": None}


def test_a_file_saved_on_windows_reads_the_same(read):
    tasks = read('\ufeff{"prompt": "a"}\r\n\r\n{"prompt": "b\u2028"}\r\n \r\n'.encode()).tasks
    assert [(task.index, task.prompt) for task in tasks] == [(0, "a"), (1, "b\u2028")]
    assert tasks[1].origin.endswith("line 3")


def test_rows_without_tests_or_room_are_counted(read):
    rows = [
        {"prompt": "a"},
        {"prompt": "a", "test_list": []},
        {"prompt": "c" * 9, **TESTS},
        {"prompt": "a", **TESTS},
    ]
    task_set = read([*rows, rows[0]], ["code"], max_prompt_tokens=9)
    assert [task.index for task in task_set.tasks] == [3]
    assert [message.split()[2] for message in task_set.messages[1:]] == ["2", "1", "1"]
    assert "line 3: its prompt is over the 9 tokens" in task_set.messages[3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no usable rows"),
        (b'{"prompt": "a"}\n{"prompt": "a",}\n', "line 2, column"),
        (b"[1]", "line 1 holds a list"),
        (json.dumps({"prompt": "a"}).encode("utf-16"), "is not UTF-8"),
        ([{"answer": 1}], "line 1: the row needs `prompt`"),
        ([{"prompt": ""}], "line 1: `prompt` must be text"),
        ([{"prompt": [{"role": "user"}]}], "line 1: `prompt` must be text"),
        ([{"prompt": "\ud83d"}], "line 1: the prompt holds half of a surrogate pair"),
    ],
)
def test_a_bad_file_is_explained(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_messages_need_a_chat_template(models, tmp_path):
    folder = shutil.copytree(models / "llama", tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    with pytest.raises(UserError, match="line 4: the model has no chat template"):
        read_data(Tokenizer(folder), models / "prompts.jsonl")


@pytest.mark.parametrize(
    ("stored", "answer"),
    [
        ("2 + 3 = 5\n#### 1,005", "1,005"),
        ("so $\\boxed{\\frac{1}{2}}$.", "\\frac{1}{2}"),
        (0, "0"),
        (2.5, "2.5"),
    ],
)
def test_a_math_rows_answer(read, stored, answer):
    (task,) = read([{"question": "a", "answer": stored}, {"question": "a", "answer": " "}], None).tasks
    assert task.answer == answer
    assert "\\boxed{}" in task.prompt[0]["content"]


def test_given_text_ends_like_a_completion(read):
    with_text, without = read([{"prompt": "a", "gold": "b"}, {"prompt": "a"}], given_column="gold").tasks
    assert (with_text.given_ids, without.given_ids) == ([B, tiny.EOS], [])
    with pytest.raises(UserError, match="has text in `other`"):
        read([{"prompt": "a", "gold": "b"}], given_column="other")


def test_rewards_follow_the_rows_and_one_that_never_applies_is_refused(read):
    code, math = {"prompt": "a", **TESTS}, {"prompt": "a", "answer": 1}
    for rows, types in [([code], ["code"]), ([math], ["math"]), ([math, code], ["code", "math"])]:
        assert [reward.type for reward in rewards_for(read(rows, None).data.examples)] == types
    both = ["code", "format"]
    assert "does not apply to 1 of them" in read([code, math], both).messages[-1]
    with pytest.raises(UserError, match="the code reward would never apply"):
        read([math], both)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("generation_config.json", "{,}", "Cannot read .*generation_config.json"),
        ("tokenizer*", None, "tokenizer"),
    ],
)
def test_a_damaged_model_folder_is_explained(models, tmp_path, name, content, message):
    folder = shutil.copytree(models / "qwen3", tmp_path / "model", ignore=shutil.ignore_patterns(name))
    if content:
        (folder / name).write_text(content)
    with pytest.raises(UserError, match=message):
        Tokenizer(folder)


def test_gsm8k_and_math_rows_need_no_mapping(read):
    rows = [
        {"question": "a", "answer": "9 * 2 = <<9*2=18>>18\n#### 18"},
        {"problem": "b", "level": "Level 1", "solution": "So $\\boxed{\\frac{1}{2}}$."},
        {"problem": "b", "solution": "\\boxed{3}", "answer": "4"},
        {"problem": "c", "solution": "The answer is left to the reader."},
    ]
    assert [task.answer for task in read(rows, None).tasks] == ["18", "\\frac{1}{2}", "4"]


def test_numbers_stand_for_text(read):
    rows = [
        {"prompt": 12, "answer": 3.0},
        {"question": 7, "answer": 1e-7},
        {"prompt": "a", "answer": float("nan")},
    ]
    first, second = read(rows, ["math"]).tasks
    assert (first.prompt, first.answer, second.answer) == ("12", "3", "0.0000001")
    assert second.prompt[0]["content"].startswith("7\n")


def test_columns_can_be_mapped_and_all_are_kept(read):
    row = {"Query": "a", "prompt": "b", "ground_truth": "1", "meta": {"gold": 2}}
    (task,) = read([row], ["math"], columns={"question": "query", "answer": "meta.gold"}).tasks
    assert (task.prompt[0]["content"][0], task.answer) == ("a", "2")
    assert task.columns.keys() >= {"Query", "meta", "ground_truth", "question", "answer"}
    with pytest.raises(
        UserError, match=r"columns\.query is `question`, but the data's columns are: Query, prompt"
    ):
        read([row], columns={"query": "question"})
    with pytest.raises(UserError, match=r"Its columns are: Query\. data\.columns"):
        read([{"Query": "a"}], None)


@pytest.mark.parametrize("name", ["answer", "ground_truth"])
def test_a_mapped_column_wins_over_the_rows_own(read, name):
    row = {"question": "a", "new": "b", "reward_model": {"ground_truth": "1"}, "meta": {"gold": "2"}}
    result = read([row], ["math"], columns={"text": "new", name: "meta.gold"})
    (task,) = result.tasks
    assert (task.prompt[0]["content"][0], task.answer, ground_truth(task.columns)) == ("b", "2", "2")
    assert len(result.messages) == 1
    assert "`meta.glod`, but no row" in read([row], ["math"], columns={name: "meta.glod"}).messages[-1]


def test_tests_in_an_unknown_form_are_not_taken_for_an_answer(read):
    unknown = ['{"test_code": "f()"}', '["assert f()"]', "[{'a': 1}]", json.dumps('{"inputs": []}')]
    answers = ["[1, 2]", "{1, 2}", "{\\pi}"]
    result = read([{"prompt": "a", "ground_truth": each} for each in unknown + answers], None)
    assert [task.answer for task in result.tasks] == answers and "Left out 4 of 7" in result.messages[1]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_a_system_prompt_and_template_options_shape_chats(read_with_template, name):
    user, system = {"role": "user", "content": "a"}, {"role": "system", "content": "b", "name": "x"}
    rows = [
        {"prompt": [user], "chat_template_kwargs": None},
        {"prompt": [system, user], "chat_template_kwargs": {"mood": True}},
        {"prompt": [user, {"role": "assistant", "content": "b"}], "chat_template_kwargs": {"other": 1}},
    ]
    texts, result = read_with_template(name, rows, system_prompt="c", chat_template_kwargs={"mood": False})
    assert texts == ["dc<end>ea<end>fg", "dhb<end>ea<end>f", "dc<end>ea<end>fb<end>fg"]
    assert len(result.messages) == 1


def test_a_setting_that_cannot_act_is_reported(read_with_template):
    settings = {"system_prompt": "c", "chat_template_kwargs": {"mod": False}}
    texts, result = read_with_template("rows.jsonl", [{"prompt": "a"}], **settings)
    assert texts == ["<s>a"]
    assert "does not read data.chat_template_kwargs.mod" in result.messages[0]
    assert "data.columns.question=prompt" in result.messages[-1]
    texts, _ = read_with_template(
        "rows.jsonl", [{"prompt": "a"}], system_prompt="c", columns={"question": "prompt"}
    )
    assert texts == ["dc<end>ea<end>f"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=[a, {path: b, wieght: 2}]", "Did you mean data.train.1.weight"),
        ("data.train=[a, {path: b, weight: 0}]", "data.train.1.weight cannot be"),
        ("data.eval={path: b, weight: 2}", "leave out `weight`"),
    ],
)
def test_a_mistake_in_the_sources_gets_one_message(override, message):
    with pytest.raises(UserError, match=rf"\A.*{message}.*\Z"):
        read_overrides(Config, ["model.path=m", override])
