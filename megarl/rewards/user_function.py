"""Runs in a reward's worker process: calls the user's function, always on the main thread."""

import asyncio
import inspect
import re
from collections.abc import Callable, Container
from functools import cache
from typing import Any, NamedTuple

from megarl.config.rewards import PythonRewardConfig, Signature
from megarl.errors import UserError
from megarl.rewards.results import Log, listed, score
from megarl.rewards.reward import Score
from megarl.rewards.signatures import VERL_ORDER, Call
from megarl.user_code import blamed_on, load_function

type Outcome = list[Score] | Exception

_COMPLETION_NAMES = {"completions", "completion_ids", "solution_str", "solution_strs"}
_ANY = (BaseException,)  # such as the time-outs of math-verify and func-timeout
_SLICE_SECONDS = 0.05


class Traits(NamedTuple):
    signature: Signature
    is_async: bool


class _Function:
    def __init__(self, config: PythonRewardConfig) -> None:
        function, self._options = load_function(config.function), config.options
        if _is_factory(function, self._options):
            with blamed_on(config.function, _ANY):
                function, self._options = function(**self._options), {}
            if not callable(function):
                raise UserError("it takes no completions, and returns no function that does.")
        parameters = inspect.signature(function).parameters
        self._function, self._names = function, parameters.keys()
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        has_other_names = not self._takes_any or _lacking(function, {*VERL_ORDER, *self._options})
        self._by_position = has_other_names and "solution_str" not in self._names
        if not self._takes_any and (unknown := self._options.keys() - self._names):
            raise UserError(f"it has no parameter {', '.join(sorted(unknown))}. Take that out of `options`.")
        named: Signature = "verl_batch" if "solution_strs" in self._names else "trl"
        self.traits = Traits(
            config.signature or ("verl" if "solution_str" in self._names else named),
            inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__),
        )

    def start(self, call: Call) -> tuple[Any, Log]:
        """The result may have to be awaited."""
        arguments, log, positional = dict(call.arguments), Log(len(call.lengths)), []
        if self.traits.signature == "trl":
            arguments |= {"log_metric": log.log_metric, "log_extra": log.log_extra}
        elif self.traits.signature == "verl" and self._by_position:
            positional = [arguments.pop(name) for name in VERL_ORDER]
        wanted = {name: value for name, value in arguments.items() if self._takes_any or name in self._names}
        try:
            return self._function(*positional, **wanted | self._options), log
        except TypeError as error:
            if re.search("required .* argument|unexpected keyword", str(error)):
                error.add_note(
                    f"With `signature: {self.traits.signature}`, a function can have {', '.join(arguments)}. "
                    "The reward's `options` give more, and its `signature` can be trl, verl or verl_batch."
                )
            raise

    def scores(self, call: Call, result: Any, log: Log) -> list[Score]:
        signature = self.traits.signature
        results = [result] if signature == "verl" else listed(result, len(call.lengths))
        return [
            score(*each, nan_is_none=signature == "trl")
            for each in zip(results, call.lengths, log.extras, strict=True)
        ]


def _lacking(function: Callable[..., Any], given: Container[str]) -> bool:
    """Whether it needs an argument that has another name."""
    return any(
        each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        for name, each in inspect.signature(function).parameters.items()
        if name not in given
    )


def _is_factory(function: Callable[..., Any], options: dict[str, Any]) -> bool:
    """A class, or a function that could never see a completion."""
    if inspect.isclass(function):
        return True
    parameters = inspect.signature(function).parameters
    is_open = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters.values())
    return not (is_open or _lacking(function, options) or _COMPLETION_NAMES & parameters.keys())


# A worker serves one reward.
_loaded: list[_Function] = []
_running: dict[int, tuple[asyncio.Task[Outcome], float]] = {}


def load(config: PythonRewardConfig) -> Traits:
    if not _loaded:
        _loaded.append(_Function(config))
    return _loaded[0].traits


@cache
def _event_loop() -> asyncio.Runner:
    """One for all calls, since async clients stay bound to the loop that first used them."""
    return asyncio.Runner()


def run_alone(config: PythonRewardConfig, call: Call) -> list[Score]:
    """Outside the event loop where it can be, so that a plain function may start its own."""
    load(config)
    with blamed_on("it", _ANY):
        result, log = _loaded[0].start(call)
        if inspect.iscoroutine(result):
            result = _event_loop().run(result)
        return _loaded[0].scores(call, result, log)


def advance(config: PythonRewardConfig, new: dict[int, Call]) -> dict[int, Outcome]:
    """Adds to an async function's calls, lets them all run for a moment, and returns those that ended."""
    load(config)
    return _event_loop().run(_advance(new, config.timeout))


async def _advance(new: dict[int, Call], timeout: float) -> dict[int, Outcome]:
    now = asyncio.get_running_loop().time
    _running.update({key: (asyncio.create_task(_run(call)), now() + timeout) for key, call in new.items()})
    await asyncio.wait([task for task, _ in _running.values()], timeout=_SLICE_SECONDS)
    ended: dict[int, Outcome] = {}
    for key, (task, deadline) in list(_running.items()):
        if task.done() or now() > deadline:
            ended[key] = TimeoutError() if task.cancel() else task.result()
            del _running[key]
    return ended


async def _run(call: Call) -> Outcome:
    try:
        with blamed_on("it", _ANY):
            result, log = _loaded[0].start(call)
            return _loaded[0].scores(call, await result, log)
    except UserError as error:
        return error
