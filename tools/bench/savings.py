"""How much each exact saving gives: an update's time with that one given up.

    python -m tools.bench.savings

A GPU gets the trainer check's 1.7B Qwen3, and a CPU two prompts of the code shape.
"""

from dataclasses import replace
from functools import partial

from megarl.platform.device import claim_device
from megarl.records import Group
from tools.bench.shapes import MODEL, SHAPES
from tools.bench.update import ANY_MODELS_IDS, random_groups, start_updates
from tools.gpu.common import median_ms
from tools.gpu.trainer import WORKLOADS, model_folder


def with_rewards(group: Group, rewards: list[float]) -> Group:
    rollouts = [replace(r, reward=reward) for r, reward in zip(group.rollouts, rewards, strict=True)]
    return Group(group.draw, rollouts)


def main() -> None:
    device = claim_device(0)
    on_gpu = device.type == "cuda"
    shape = WORKLOADS["cuda"][1] if on_gpu else SHAPES["code"]._replace(prompts=2)
    update = start_updates(model_folder(device).name if on_gpu else MODEL, device)
    groups = random_groups(shape, ANY_MODELS_IDS)
    apart = random_groups(shape._replace(prompts=shape.prompts * shape.samples, samples=1), ANY_MODELS_IDS)
    half_flat = [with_rewards(group, [1.0] * shape.samples) for group in groups[::2]] + groups[1::2]
    cases = {
        "as it is": partial(update, groups),
        "with a prompt for each sample": partial(update, apart, name="reinforce_pp", kl_coef=0),
        "with a pass for the old logprobs": partial(update, groups, "old_logprobs"),
        "with the head's logits computed twice": partial(update, groups, policy_loss="sequence_clip"),
        "where half of the groups have equal rewards": partial(update, half_flat),
    }
    update(random_groups(shape._replace(prompts=1, samples=2), ANY_MODELS_IDS))  # makes Adam's state
    first = None
    for name, work in cases.items():
        milliseconds = median_ms(work, device)
        first = first or milliseconds
        print(f"{name:<45}{milliseconds / 1000:7.2f} s  {milliseconds / first:.2f}x", flush=True)


if __name__ == "__main__":
    main()
