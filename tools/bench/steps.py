"""Whole steps on a CPU, beside TRL's GRPO trainer and a plain transformers pass.

    python -m tools.bench.steps [--shapes code ...] [--systems megarl trl plain] [--steps N]

It needs the `benchmark` extra. Each figure is that of the fastest step. The peers train in BF16, or in FP32
on a CPU that lacks BF16, where that is far faster for them.
"""

import argparse
import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from tools.bench import shapes
from tools.bench.commands import read_steps, run_module
from tools.bench.shapes import MODEL, SHAPES, Shape, prompt_rows

SYSTEMS = ["megarl", "trl", "plain"]


def megarl_command(shape: Shape, steps: int, folder: Path) -> list[str]:
    (data := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, prompt_rows(shape, steps))))
    config = {
        "model": {"path": MODEL},
        "data": {"train": str(data)},
        "rewards": [{"type": "python", "function": f"{shapes.__file__}:noise"}],
        "rollout": {
            "prompts_per_step": shape.prompts,
            "samples_per_prompt": shape.samples,
            "max_new_tokens": shape.new_tokens,
            "ignore_eos": True,
        },
        "run": {"dir": str(folder), "steps": steps},
    }
    (path := folder / "bench.yaml").write_text(json.dumps(config))
    return ["megarl", "train", str(path)]


def measure(system: str, shape: str, options: argparse.Namespace) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        if system == "megarl":
            command = megarl_command(SHAPES[shape], options.steps, Path(folder)) + options.overrides
        else:
            command = ["tools.bench.peers", system, shape, options.peer_dtype, str(options.steps), folder]
        cost = run_module(*command)
        return min(read_steps(Path(folder)), key=lambda step: step["time/step"]) | {"peak_gb": cost.peak_gb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--peer-dtype", choices=["auto", "bfloat16", "autocast", "float32"], default="auto")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for megarl")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for shape in options.shapes:
        own = None
        for system in options.systems:
            figures = measure(system, shape, options)
            step, generate = figures["time/step"], figures["time/generate"]
            line = f"{shape:<11}{system:<7}{step:6.1f} s, of which {generate:4.1f} s generation"
            line += f"; peak {figures['peak_gb']:.1f} GB; "
            if system == "megarl":
                own = figures
                line += ", ".join(
                    f"{name} {figures[f'time/{name}'] / step:.1%}" for name in ("sync", "grade")
                )
                line += f"; training at {figures['throughput/mfu']:.0%} of the matmul ceiling"
            elif own and system == "trl":
                outside = (step - generate) / (own["time/step"] - own["time/generate"])
                line += f"megarl is {step / own['time/step']:.2f}x, and {outside:.2f}x outside generation"
                floor = own["time/train"] * own["throughput/mfu"]
                line += f"; training at the ceiling would give {step / (own['time/generate'] + floor):.2f}x"
                line += f" and {(step - generate) / floor:.2f}x"
            elif own:
                line += f"megarl's trainer is {step / own['time/train']:.2f}x"
            print(line, flush=True)


if __name__ == "__main__":
    main()
