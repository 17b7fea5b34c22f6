import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from megarl.cli import app
from megarl.commands.convert import convert
from megarl.config.schema import ModelConfig
from megarl.errors import UserError
from megarl.weights.architectures import weight_table
from megarl.weights.export import export_model
from megarl.weights.load import load_shards
from megarl.weights.megatron_writer import write_checkpoint
from megarl.weights.source import open_model, open_path
from tests import tiny

MODELS = [*tiny.ARCHITECTURES, "llama-bf16"]
CASES = [
    *(f"{model}:{layout}" for model in tiny.ARCHITECTURES for layout in ("tp2", "pp2")),
    "qwen3_moe:ep2",
    "qwen3_moe:tp2-ep2:transformer-engine-keys",
]


def tensors_in(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def assert_same(actual, expected):
    assert len(expected) > 10
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def converted(to, source, destination, *overrides):
    convert(to, str(source), str(destination), overrides)
    return destination


def run_python(*arguments):
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-8000:]
    return result.stdout


@pytest.fixture(scope="module")
def both(models, tmp_path_factory):
    """MODEL/hf and MODEL/megatron, for each tiny model."""
    folder = tmp_path_factory.mktemp("both")
    for model in MODELS:
        converted(
            "megatron", shutil.copytree(models / model, folder / model / "hf"), folder / model / "megatron"
        )
    return folder


@pytest.fixture(scope="module")
def launched(both):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run_python("-m", *torchrun, "-m", "tests.convert_ranks", both, *CASES)
    return both


@pytest.fixture
def checkpoint(both, tmp_path):
    return shutil.copytree(both / "llama" / "megatron", tmp_path / "checkpoint")


@pytest.fixture
def original(models, tmp_path):
    return shutil.copytree(models / "llama-bf16", tmp_path / "original")


@pytest.mark.parametrize("model", MODELS)
def test_there_and_back_gives_the_same_tensors_and_files(both, model, tmp_path):
    start, back = both / model / "hf", converted("hf", both / model / "megatron", tmp_path / "back")
    assert_same(tensors_in(back), tensors_in(start))
    assert {path.name for path in back.iterdir()} == {path.name for path in start.iterdir()}
    for name in ("chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (back / name).read_bytes() == (start / name).read_bytes()
    assert json.loads((back / "config.json").read_text()) == json.loads((start / "config.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_megatron_fills_its_model_from_a_converted_one(launched, case):
    for rank in range(2):
        result = json.loads((launched / f"{case}.{rank}.json").read_text())
        assert result["compared"] > 10
        assert result["wrong"] == []


@pytest.mark.parametrize("case", CASES)
def test_a_training_checkpoint_converts_without_its_padding_and_its_optimizer(launched, case, tmp_path):
    back = tensors_in(converted("hf", launched / case, tmp_path / "back"))
    assert_same(back, tensors_in(launched / case.split(":")[0] / "hf"))
    assert len(back["model.embed_tokens.weight"]) == tiny.VOCAB_SIZE


@pytest.mark.parametrize("model", tiny.ARCHITECTURES)
def test_model_path_takes_a_checkpoint(both, model):
    source = open_model(ModelConfig(path=str(both / model / "megatron"), dtype="bfloat16"))
    stored = tensors_in(both / model / "hf")
    expected = {
        name: weight.shard([stored[each] for each in weight.sources], 1, 2).bfloat16()
        for name, weight in weight_table(source.config, 2).items()
    }
    shards = {name: torch.empty_like(shard) for name, shard in expected.items()}
    load_shards(shards, source, 1, 2)
    assert_same(shards, expected)


@pytest.mark.slow
def test_an_export_in_several_files_samples_alike_in_transformers_and_vllm(both, tmp_path):
    source = open_path(str(both / "llama" / "megatron"))
    export_model(source.tensors(), source, tmp_path, file_bytes=40_000)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert model.config.rope_parameters == tiny.ARCHITECTURES["llama"]["rope_parameters"]
    assert model.generation_config.eos_token_id == [tiny.EOS, tiny.END_OF_TURN]
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<s>a<end>"
    pytest.importorskip("vllm")
    prompt = "cafe had a bed " * 2
    lines = run_python("-m", "tests.convert_vllm", tmp_path, prompt).splitlines()
    prompt_ids, ids, logprobs = json.loads(next(line for line in lines if line.startswith("[[")))
    assert prompt_ids == tokenizer.encode(prompt)
    expected = model(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1].log_softmax(-1)
    assert logprobs == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=1e-4)


def test_an_older_config_keeps_its_spelling(original, tmp_path):
    config = json.loads((original / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "torch_dtype": config.pop("dtype")}
    (original / "config.json").write_text(json.dumps(config))
    (original / "generation_config.json").unlink()
    back = converted(
        "hf", converted("megatron", original, tmp_path / "a", "model.dtype=float32"), tmp_path / "b"
    )
    assert json.loads((back / "config.json").read_text()) == config | {"torch_dtype": "float32"}
    assert json.loads((back / "generation_config.json").read_text())["eos_token_id"] == tiny.EOS
    assert_same(tensors_in(back), {name: tensor.float() for name, tensor in tensors_in(original).items()})


def test_each_tensor_keeps_its_own_dtype(original, tmp_path):
    mixed = {name: t.float() if "norm" in name else t.half() for name, t in tensors_in(original).items()}
    save_file(mixed, original / "model.safetensors")
    back = converted("hf", converted("megatron", original, tmp_path / "a"), tmp_path / "b")
    assert_same(tensors_in(back), mixed)
    assert json.loads((back / "config.json").read_text())["dtype"] == "float16"
    name = "model.layers.1.input_layernorm.weight"
    save_file(mixed | {name: mixed[name].half()}, original / "model.safetensors")
    with pytest.raises(UserError, match=rf"{name}.*set model\.dtype"):
        converted("megatron", original, tmp_path / "c")


def test_a_parameter_may_span_many_chunks(both, tmp_path):
    write_checkpoint(open_path(str(both / "qwen2" / "hf")), tmp_path, chunk_bytes=700)
    assert_same(dict(open_path(str(tmp_path)).tensors()), tensors_in(both / "qwen2" / "hf"))


def test_an_export_takes_any_order_and_keeps_no_tensor(models, tmp_path):
    stored = tensors_in(models / "llama")

    def stream():
        for name in sorted(stored, reverse=True):
            box = [stored[name].clone()]
            watch = weakref.ref(box[0])
            yield name, box.pop()
            assert watch() is None

    export_model(stream(), open_path(str(models / "llama")), tmp_path)
    assert_same(tensors_in(tmp_path), stored)


def test_an_export_with_a_hole_or_with_padding_fails(models, tmp_path):
    source, stored = open_path(str(models / "llama")), tensors_in(models / "llama")
    with pytest.raises(ValueError, match=r"not given model\.norm"):
        export_model([entry for entry in stored.items() if "model.norm" not in entry[0]], source, tmp_path)
    with pytest.raises(ValueError, match=r"no place for model\.embed_tokens"):
        export_model((stored | {"model.embed_tokens.weight": torch.zeros(18, 32)}).items(), source, tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2}, r"shape of decoder\.layers"),
        ({"intermediate_size": 24}, r"shape of decoder\.layers\.mlp\.linear_fc1"),
        ({"vocab_size": 18}, "shape of embedding"),
        ({"tie_word_embeddings": False}, r"lack output_layer\.weight"),
        ({"model_type": "qwen3"}, "lack .*q_layernorm"),
    ],
)
def test_a_checkpoint_that_contradicts_its_config_is_refused(checkpoint, changes, message):
    path = checkpoint / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        open_path(str(checkpoint))


def test_a_weight_that_would_be_dropped_is_refused(both, tmp_path):
    folder = shutil.copytree(both / "qwen3" / "megatron", tmp_path / "checkpoint")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    with pytest.raises(UserError, match=r"hold output_layer\.weight"):
        open_path(str(folder))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", None, "with no config.json"),
        (".metadata", None, "lacks the hidden file"),
        (".metadata", lambda data: data[:-50], "Cannot read"),
        ("__1_0.distcp", None, "missing or cut short"),
        ("__1_0.distcp", lambda data: data[:-1], "missing or cut short"),
        ("__1_0.distcp", lambda data: bytes(len(data)), "is damaged"),
        ("megarl.json", lambda data: b'{"format_version": 3}', "format_version 3"),
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_a_damaged_checkpoint_is_explained_and_leaves_nothing(checkpoint, tmp_path, name, change, message):
    if change:
        (checkpoint / name).write_bytes(change((checkpoint / name).read_bytes()))
    else:
        (checkpoint / name).unlink()
    with pytest.raises(UserError, match=message):
        converted("hf", checkpoint, tmp_path / "back")
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_an_index_cannot_run_code(checkpoint, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (checkpoint / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(UserError, match="Refusing to unpickle"):
        open_path(str(checkpoint))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("to", ["megatron", "hf"])
def test_a_write_that_fails_is_explained_and_leaves_nothing(models, tmp_path, to):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*File too large"):
            converted(to, models / "llama", tmp_path / "result")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []


def test_only_a_new_or_empty_folder_is_written(models, tmp_path):
    (folder := tmp_path / "empty").mkdir()
    report = convert(
        "megatron", str(models / "llama"), str(folder), ["parallel.tensor=2", "parallel.expert=4"]
    )
    assert "loads at any layout" in report
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert len({path.stat().st_mode for path in before}) == 1
    for taken in (folder, folder / "config.json"):
        with pytest.raises(UserError, match="already exists"):
            converted("megatron", models / "qwen2", taken)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_commands_go_there_and_back(models, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    monkeypatch.setattr("megarl.commands.convert.keep_tensors_off_the_heap", lambda: None)
    there, back = str(tmp_path / "there"), str(tmp_path / "back")
    for arguments in (
        ["to-megatron", str(models / "qwen3"), there, "model.dtype=bfloat16"],
        ["to-hf", there, back],
    ):
        result = CliRunner().invoke(app, ["convert", *arguments], catch_exceptions=False)
        assert f"in bfloat16 to {arguments[2]}" in result.output
    expected = {name: tensor.bfloat16() for name, tensor in tensors_in(models / "qwen3").items()}
    assert_same(tensors_in(tmp_path / "back"), expected)
