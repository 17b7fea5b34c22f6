"""Runs a run's rewards on each group, and sums them by weight."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from megarl.config.code_reward import CodeRewardConfig
from megarl.config.rewards import FormatRewardConfig, MathRewardConfig, PythonRewardConfig, RewardConfig
from megarl.config.sandbox import SandboxConfig
from megarl.records import Group, Rollout
from megarl.rewards.code import CodeReward
from megarl.rewards.format import FormatReward
from megarl.rewards.math import MathReward
from megarl.rewards.python import PythonReward
from megarl.rewards.reward import PAST_DEADLINE, Reward, Score
from megarl.rewards.signatures import TrainerState
from megarl.runtime.placement import read_placement
from megarl.sandbox import Pool, Share

type Started = dict[str, Callable[[], list[Score]]]  # by reward


class Grader:
    def __init__(
        self,
        configs: Sequence[RewardConfig],
        sandbox: SandboxConfig,
        graders_on_node: int,
        steps: int = 1,
        epochs: float = 1.0,
    ) -> None:
        """`steps` and `epochs` are the run's length, which only TRL's functions are told."""
        self._rewards: dict[str, tuple[float, Reward]] = {}
        rank, size, local_rank, local_size = read_placement()
        pools = max(graders_on_node * size // local_size, 1)
        self._pool_terms = sandbox, Share(local_size, graders_on_node, rank * pools // size, pools)
        self._pool: Pool | None = None
        with ExitStack() as started:
            started.callback(lambda: self._pool.close() if self._pool else None)
            for place, config in enumerate(configs):
                reward: Reward
                match config:
                    case CodeRewardConfig():
                        reward = CodeReward(config, self.sandbox())
                    case MathRewardConfig():
                        reward = MathReward(config)
                    case FormatRewardConfig():
                        reward = FormatReward(config)
                    case PythonRewardConfig():
                        reward = PythonReward(config, TrainerState(steps, epochs, rank == 0, local_rank == 0))
                started.callback(reward.close)
                name = f"{config.name}_{place}" if config.name in self._rewards else config.name
                self._rewards[name] = (config.weight, reward)
            self._started = started.pop_all()

    @property
    def sandbox_description(self) -> str | None:
        return self._pool.description if self._pool else None

    def sandbox(self) -> Pool:
        """Started when a code reward or a pipeline first needs it."""
        self._pool = self._pool or Pool(*self._pool_terms)
        return self._pool

    def start(self, part: Group) -> Started:
        """Runs some rollouts' programs ahead of their group, which may long wait for one more answer."""
        rewards = self._rewards.items()
        return {name: reward.submit(part) for name, (_, reward) in rewards if isinstance(reward, CodeReward)}

    def submit(self, group: Group, parts: Sequence[Started] = ()) -> Callable[[], Group]:
        """Starts grading without blocking. The function that it returns waits, and fills in the rewards.

        `parts` is empty, or what `start` gave for all of the group's rollouts, in order.
        """
        waits = {
            name: [part[name] for part in parts if name in part] or [reward.submit(group)]
            for name, (_, reward) in self._rewards.items()
        }

        def wait() -> Group:
            by_reward = {name: [score for part in waits[name] for score in part()] for name in waits}
            for index, rollout in enumerate(group.rollouts):
                self._combine(rollout, {name: scores[index] for name, scores in by_reward.items()})
            return group

        return wait

    def _combine(self, rollout: Rollout, scores: Mapping[str, Score]) -> None:
        for name, score in scores.items():
            rollout.extras |= {f"{name}/{key}": value for key, value in (score.extras or {}).items()}
        weights = {name: weight for name, (weight, _) in self._rewards.items()}
        rollout.scores = {name: score.value for name, score in scores.items() if score.value is not None}
        rollout.statuses = {name: score.status for name, score in scores.items() if score.status}
        rollout.feedback = {name: score.feedback for name, score in scores.items() if score.feedback}
        if rollout.scores and PAST_DEADLINE not in scores.values():
            rollout.reward = sum(weights[name] * value for name, value in rollout.scores.items())
            dense = [
                [weights[name] * value for value in s.per_token] for name, s in scores.items() if s.per_token
            ]
            rollout.token_rewards = list(map(sum, zip(*dense, strict=True))) or None

    def close(self) -> None:
        self._started.close()
