"""From a completion to its reward."""

from collections.abc import Callable

from megarl.config.code_reward import CodeRewardConfig
from megarl.sandbox.extract import extract_program, is_one_block
from megarl.sandbox.pool import Pool
from megarl.sandbox.suite import Suite
from megarl.sandbox.verdict import Status, Verdict


def start_marking(
    pool: Pool,
    config: CodeRewardConfig,
    suite: Suite,
    completion: str,
    prompt: str = "",
    group: int | None = None,
) -> Callable[[], tuple[float, Verdict]]:
    """Never blocks. The function that it returns waits. `prompt` is any text that the model continued."""
    future = pool.submit(extract_program(completion, suite, prompt), suite, config.partial_credit, group)
    bonus = config.format_bonus if config.format_bonus and is_one_block(completion, prompt) else 0.0

    def wait() -> tuple[float, Verdict]:
        verdict = future.result()
        return reward_for(verdict, config) + bonus, verdict

    return wait


def reward_for(verdict: Verdict, config: CodeRewardConfig) -> float:
    # Writing no code must not be a way around the penalty.
    if verdict.status in (Status.SYNTAX_ERROR, Status.NO_CODE):
        return 0.0 - config.compile_penalty
    return verdict.share if config.partial_credit else float(verdict.status is Status.PASSED)
