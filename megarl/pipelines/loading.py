"""Finds the pipeline that a config names, and runs it."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from megarl.config.options import typed
from megarl.config.schema import RolloutConfig
from megarl.errors import UserError
from megarl.pipelines.episode import Episode
from megarl.pipelines.python_tool import python_tool
from megarl.pipelines.repair import repair
from megarl.pipelines.thinking_budget import thinking_budget
from megarl.records import Rollout
from megarl.user_code import blamed_on, load_function

_SHIPPED = {function.__name__: function for function in (repair, python_tool, thinking_budget)}


async def _one_answer(episode: Episode) -> None:
    await episode.generate()


class Pipeline:
    def __init__(self, config: RolloutConfig) -> None:
        self._name = config.pipeline
        self._function: Callable[..., Awaitable[Any]] = (
            _find(config.pipeline) if config.pipeline else _one_answer
        )
        self.runs_code = self._function in (repair, python_tool)  # a user's starts the sandbox on first use
        self.tools: list[dict[str, Any]] | None = getattr(self._function, "tools", None)
        signature = inspect.signature(self._function)
        texts = {
            name for name, parameter in signature.parameters.items() if isinstance(parameter.default, str)
        }
        self._options = {
            name: value if name in texts else typed(value, str)
            for name, value in config.pipeline_options.items()
        }
        try:
            signature.bind(None, **self._options)
        except TypeError as error:
            raise UserError(f"rollout.pipeline_options do not fit rollout.pipeline: {error}.") from None

    async def run(self, episode: Episode) -> list[Rollout]:
        with blamed_on(f"On {episode.task.origin}, the pipeline {self._name}"):
            result = await self._function(episode, **self._options)
        ends = [episode] if result is None else [result] if isinstance(result, Episode) else result
        if not (isinstance(ends, list | tuple) and ends and all(isinstance(end, Episode) for end in ends)):
            raise UserError(
                f"The pipeline {self._name} must return nothing, an episode or a list of them, "
                f"not {result!r:.200}."
            )
        return [end.rollout(branch) for branch, end in enumerate(ends)]


def _find(name: str) -> Callable[..., Awaitable[Any]]:
    if name in _SHIPPED:
        return _SHIPPED[name]
    if ":" not in name:
        raise UserError(f"rollout.pipeline is {name}. It must be {', '.join(_SHIPPED)} or file.py:function.")
    if not inspect.iscoroutinefunction(function := load_function(name)):
        raise UserError(f"The pipeline {name} must be defined with `async def`.")
    return function
