"""Where a CPU spends an update and a decoding step, on each shape: python -m tools.bench.profile

Decoding is half-way through the answers. Attention includes the gathering of its keys.
"""

import os
import re
import time
from collections.abc import Callable
from functools import partial

import torch

from megarl.platform.device import claim_device
from tools.bench.shapes import MODEL, SHAPES
from tools.bench.update import ANY_MODELS_IDS, random_groups, start_updates

_KINDS = {
    "matmuls": r"aten::(add)?mm",
    "attention": "attention|aten::index_select",
    "conversions and copies": "aten::copy_",
    "planning": "planning",
}
_DECODING_STEPS = 5


def shares(work: Callable[[], object]) -> str:
    """Of the time that `work` takes, by what torch's operators have in their names."""
    with torch.profiler.profile() as profile:
        start = time.perf_counter()
        work()
        microseconds = (time.perf_counter() - start) * 1e6
    operators = profile.key_averages()
    spent = {
        kind: sum(each.self_cpu_time_total for each in operators if re.search(pattern, each.key))
        for kind, pattern in _KINDS.items()
    }
    spent["the rest"] = microseconds - sum(spent.values())
    return ", ".join(f"{kind} {part / microseconds:.2%}" for kind, part in spent.items())


def profile_updates(device: torch.device) -> None:
    from megarl.batching.batcher import Batcher

    Batcher.distribute = torch.profiler.record_function("planning")(Batcher.distribute)
    update = start_updates(MODEL, device)
    update(random_groups(SHAPES["code"]._replace(prompts=1), ANY_MODELS_IDS))  # touches the memory
    for name, shape in SHAPES.items():
        groups = random_groups(shape, ANY_MODELS_IDS)
        print(f"update, {name}: {shares(partial(update, groups))}", flush=True)


def profile_decoding(device: torch.device) -> None:
    from safetensors.torch import load_file

    from megarl.config.schema import ModelConfig, RolloutConfig
    from megarl.rollout.engine import Request, Sampling, Workload, start_engine
    from megarl.weights.source import open_model

    source = open_model(ModelConfig(path=MODEL))
    engine = start_engine(RolloutConfig(), source, Workload(frozenset(), 700, 64, 1.0), device)
    engine.sleep()
    engine.load_weights(iter(load_file(source.folder / "model.safetensors").items()), 0)
    engine.wake()
    for name, shape in SHAPES.items():
        groups = random_groups(shape._replace(new_tokens=shape.new_tokens // 2), ANY_MODELS_IDS)
        contexts = [g.draw.task.prompt_ids + r.completion_ids for g in groups for r in g.rollouts]
        engine.step([Request(key, ids, key, Sampling(1, 1, None, 20)) for key, ids in enumerate(contexts)])
        for _ in range(_DECODING_STEPS):  # by when every context has been read
            engine.step([])
        print(f"decoding, {name}: {shares(lambda: [engine.step([]) for _ in range(_DECODING_STEPS)])}")
        engine.interrupt()


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    profile_updates(cpu := claim_device(0))
    profile_decoding(cpu)
