"""Trained tokens per second on a long-tailed workload, on-policy and with rollouts carried over.

    python -m tools.bench.staleness [--staleness 0 2 4] [--steps 24] [--model NAME] [KEY=VALUE...]

One answer in 16 is 8 times the median length. Every mode gets the same lengths, whatever the model writes.
Without --model it makes a small random one, so that a CPU's decoding step, like a GPU's, costs about the same
for one sequence as for many.
"""

import argparse
import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

from megarl.pipelines import Episode
from tools.bench import shapes
from tools.bench.commands import read_steps, run_module

LONG_SHARE, LONG_FACTOR = 1 / 16, 8
WARM_UP_STEPS = 2  # the first has no rollouts carried into it


async def long_tailed(episode: Episode, median: int) -> None:
    generator = random.Random(episode.seed)
    factor = LONG_FACTOR if generator.random() < LONG_SHARE else generator.uniform(0.5, 1.5)
    await episode.generate(round(median * factor))


def small_model(folder: Path) -> str:
    import torch
    import transformers

    like = shapes.MODEL
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 1, "num_key_value_heads": 1}
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(like, **shape)
    ).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(like).save_pretrained(folder)
    return str(folder)


def measure(staleness: int, options: argparse.Namespace) -> tuple[float, str]:
    with TemporaryDirectory() as folder:
        settings = {
            "model.path": options.model or small_model(Path(folder, "model")),
            "data.eval": None,
            "rewards": [{"type": "python", "function": f"{shapes.__file__}:noise"}],
            "rollout.prompts_per_step": 4,
            "rollout.samples_per_prompt": 4,
            "rollout.max_new_tokens": options.median * LONG_FACTOR,
            "rollout.ignore_eos": True,
            "rollout.pipeline": f"{__file__}:long_tailed",
            "rollout.pipeline_options": {"median": options.median},
            "rollout.max_staleness": staleness,
            "run.steps": WARM_UP_STEPS + options.steps,
            "run.dump_rollouts": True,
            "run.dir": folder,
        }
        overrides = [
            f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in settings.items()
        ]
        run_module("megarl", "train", "quickstart", *overrides, *options.overrides)
        steps = read_steps(Path(folder))[WARM_UP_STEPS:]
    tokens = sum(step["rollout/length"] * step["rollout/kept"] for step in steps)
    seconds = {name: sum(step[f"time/{name}"] for step in steps) for name in ("step", "generate", "train")}
    age = sum(step["rollout/staleness"] for step in steps) / len(steps)
    times = ", ".join(f"{name} {total / len(steps):.1f} s" for name, total in seconds.items())
    return tokens / seconds["step"], f"{tokens:.0f} tokens; {times}; mean age {age:.2f} steps"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 2, 4])
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--model")
    parser.add_argument("--median", type=int, default=24)
    parser.add_argument("overrides", nargs="*")
    options, first = parser.parse_args(), None
    for staleness in options.staleness:
        rate, details = measure(staleness, options)
        first = first or rate
        print(f"max_staleness {staleness}: {rate:.1f} tokens/s, {rate / first:.2f}x ({details})", flush=True)


if __name__ == "__main__":
    main()
