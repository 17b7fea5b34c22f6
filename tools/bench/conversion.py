"""Peak memory of converting and loading, by number of layers: python -m tools.bench.conversion [LAYERS ...]

The models are random BF16 Llamas. Each measurement has a process of its own, whose resident memory includes
the pages of the files that it has mapped.
"""

import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from megarl.commands.convert import Format, convert, keep_tensors_off_the_heap
from megarl.platform import megatron_cpu
from megarl.weights.architectures import weight_table
from megarl.weights.load import load_shards
from megarl.weights.source import open_path

SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}


def save_model(folder: Path, layers: int) -> None:
    config = LlamaConfig(**SHAPE, num_hidden_layers=layers)
    config.save_pretrained(folder)
    with torch.device("meta"):
        outlines = AutoModelForCausalLM.from_config(config).state_dict()
    noise = torch.randn(max(outline.numel() for outline in outlines.values())).bfloat16()
    tensors = {name: noise[: each.numel()].view(each.shape).clone() for name, each in outlines.items()}
    save_file(tensors, folder / "model.safetensors")
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def memory_mib(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) >> 10


def cost(work: Callable[[], object]) -> str:
    before, start = memory_mib("VmRSS"), time.perf_counter()
    work()
    return f"{memory_mib('VmHWM') - before} MiB, {time.perf_counter() - start:.1f} s"


def conversion_cost(to: Format, source: Path, destination: Path) -> str:
    keep_tensors_off_the_heap()  # as the command does
    return cost(lambda: convert(to, str(source), str(destination)))


def loading_cost(folder: Path) -> str:
    """For the first of two tensor-parallel ranks. Its shards share one buffer, which is not counted."""
    source = open_path(str(folder))
    shapes = {
        name: weight.shard([source.weights.outlines[each] for each in weight.sources], 0, 2).shape
        for name, weight in weight_table(source.config, 2).items()
    }
    buffer = torch.ones(max(shape.numel() for shape in shapes.values()), dtype=source.dtype)
    shards = {name: buffer[: shape.numel()].view(shape) for name, shape in shapes.items()}
    return cost(lambda: load_shards(shards, source, 0, 2))


def in_new_process[T](function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    megatron_cpu.install()  # the imports, which the forked processes then start with
    import megarl.data.tokenizer
    import megarl.weights.megatron_reader
    import megarl.weights.megatron_writer  # noqa: F401

    print(f"Peak memory above that of the imports, which is {memory_mib('VmRSS')} MiB.\n")
    print("| Layers | Model | to-megatron | to-hf | Loading safetensors | Loading a checkpoint |")
    print("|---" * 6 + "|")
    for layers in map(int, sys.argv[1:] or (2, 8, 32)):
        with TemporaryDirectory() as scratch:
            original, checkpoint, back = (Path(scratch) / name for name in ("hf", "megatron", "back"))
            in_new_process(save_model, original, layers)
            cells = [
                f"{(original / 'model.safetensors').stat().st_size >> 20} MiB",
                in_new_process(conversion_cost, "megatron", original, checkpoint),
                in_new_process(conversion_cost, "hf", checkpoint, back),
                in_new_process(loading_cost, original),
                in_new_process(loading_cost, checkpoint),
            ]
            print(f"| {layers} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
