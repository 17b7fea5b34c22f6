"""The groups that one engine is working on: it runs their pipelines, and has each graded as it ends."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from typing import NamedTuple

from megarl.data.tokenizer import Tokenizer
from megarl.errors import UserError
from megarl.pipelines.episode import Episode, Means, derived_seed
from megarl.pipelines.event_loop import event_loop
from megarl.pipelines.loading import Pipeline
from megarl.records import Completion, Draw, Group, Rollout
from megarl.rewards.grader import Grader, Started
from megarl.rollout.engine import Engine, Request, Sampling
from megarl.runtime.pulse import PULSE
from megarl.tracking.tally import Tally

# What has been sampled for a group. A pipeline cannot be saved, so after a resume it runs again, and is
# given these for as long as it asks for the same.
type Transcript = dict[str, Completion]
type _Sample = asyncio.Task[tuple[list[Rollout], Started]]

_NOTHING = Completion([], [], [], "")
_IDLE_SECONDS = 0.005


class Station(NamedTuple):
    """What a rank has to make rollouts with."""

    engine: Engine
    tokenizer: Tokenizer
    pipeline: Pipeline
    grader: Grader | None  # only the first rank of an engine has one, and runs pipelines


@dataclass
class _Work:
    draw: Draw
    transcript: Transcript
    samples: list[_Sample] = field(default_factory=list)
    graded: Callable[[], Group] | None = None


class _Call(NamedTuple):
    """A `generate` that is waiting for the engine."""

    work: _Work
    name: str  # in the transcript
    request: Request
    result: asyncio.Future[Completion]


class Desk:
    """All the ranks of an engine call `advance` and `pause` together. The first tells the others the rest."""

    def __init__(self, station: Station, sampling: Sampling, samples: int, patience_minutes: float) -> None:
        self._patience_minutes, self._idle_seconds = patience_minutes, 0.0
        self._station, self._sampling, self._samples = station, sampling, samples
        self._work: dict[int, _Work] = {}  # by draw
        self._unsent: list[_Call] = []
        self._sent: dict[int, _Call] = {}
        self._keys = count()
        self._ended: list[tuple[_Work, _Sample]] = []
        self.unfinished = 0  # samples

    @property
    def finished(self) -> set[int]:
        return {number for number, work in self._work.items() if work.graded}

    def start(self, draw: Draw, transcript: Transcript) -> None:
        _, tokenizer, pipeline, grader = self._station
        if not grader:
            return
        work = self._work[draw.number] = _Work(draw, transcript)
        limit = self._sampling.max_new_tokens
        means = Means(draw.task, tokenizer, limit, partial(self._complete, work), grader.sandbox)

        async def sample(seed: int) -> tuple[list[Rollout], Started]:
            rollouts = await pipeline.run(Episode(means, seed))
            return rollouts, grader.start(Group(draw, rollouts))

        for index in range(self._samples):
            work.samples.append(task := event_loop().create_task(sample(draw.seed + index)))
            task.add_done_callback(lambda task: self._ended.append((work, task)))
        self.unfinished += self._samples

    def advance(self, steps: int | None) -> None:
        """Until that many steps of the engine, the end of the work or a stop, whichever comes first."""
        engine = self._station.engine
        for step in count():
            self.run_pipelines()
            goes_on = self.unfinished and not PULSE.stop and step != steps
            if (requests := engine.from_first_rank(self._send() if goes_on else None)) is None:
                return
            for key, completion in engine.step(requests).items():
                if call := self._take_back(key):
                    call.result.set_result(_record(call, completion))
            PULSE.tick()

    def pause(self) -> None:
        """Empties the engine. What it had sampled is kept, and the next `advance` goes on from there."""
        for key, completion in self._station.engine.interrupt().items():
            if call := self._take_back(key):
                _record(call, completion)
                self._unsent.append(call)
        event_loop().stop_clock()

    def hand_in(self, numbers: Iterable[int]) -> list[Callable[[], Group]]:
        """For those of the finished groups that are here, functions that wait for their rewards."""
        own = [self._work.pop(number).graded for number in numbers if number in self._work]
        return list(filter(None, own))

    def transcripts(self) -> dict[int, Transcript]:
        return {number: dict(work.transcript) for number, work in self._work.items()}

    def tally_caches(self, tally: Tally) -> None:
        """What they have saved since the last call."""
        engine, grader = self._station.engine, self._station.grader
        tally.average("cache/prefix_hit_rate", engine.cached_tokens, engine.context_tokens)
        engine.cached_tokens = engine.context_tokens = 0
        if grader and grader.sandbox_description:
            tally.add("cache/sandbox_hits", grader.sandbox().take_hits())

    def run_pipelines(self) -> None:
        is_idle = self.unfinished and not (self._sent or self._unsent)
        self._idle_seconds = self._idle_seconds + _IDLE_SECONDS if is_idle else 0
        if self._idle_seconds > self._patience_minutes * 60:
            origin = next(work.draw.task.origin for work in self._work.values() if not work.graded)
            raise UserError(
                f"On {origin}, rollout.pipeline neither generated nor ended for {self._patience_minutes:g} "
                "minutes. If it was only slow, raise run.stall_minutes."
            )
        event_loop().start_clock()
        event_loop().run_until_complete(asyncio.sleep(_IDLE_SECONDS if is_idle else 0))
        ended, self._ended = self._ended, []
        for work, task in ended:
            self.unfinished, self._idle_seconds = self.unfinished - 1, 0
            if task.exception() and PULSE.stop:  # the signal may have killed the sandbox
                return
            task.result()
            if not work.graded and all(sample.done() for sample in work.samples):
                assert self._station.grader
                rollouts, started = zip(*(sample.result() for sample in work.samples), strict=True)
                work.graded = self._station.grader.submit(Group(work.draw, list(chain(*rollouts))), started)

    async def _complete(self, work: _Work, context: list[int], seed: int, limit: int) -> Completion:
        name = f"{seed}/{limit}/{hash(tuple(context))}"  # integers hash alike in every process
        if (known := work.transcript.get(name, _NOTHING)).finish_reason:
            return known
        request = Request(-1, context, seed, self._sampling._replace(max_new_tokens=limit))
        self._unsent.append(call := _Call(work, name, request, event_loop().create_future()))
        return await call.result

    def _take_back(self, key: int) -> _Call | None:
        """Not a cancelled call, whose tokens would end up in front of those of its retry."""
        call = self._sent.pop(key, None)
        return call if call and not call.result.cancelled() else None

    def _send(self) -> list[Request]:
        """In an order that does not depend on timing, or on whether the run was resumed."""
        requests = []
        for call in sorted(self._unsent, key=lambda call: (call.work.draw.number, call.request.seed)):
            request, known = call.request._replace(key=next(self._keys)), call.work.transcript.get(call.name)
            if call.result.cancelled():
                continue
            if known and known.ids:
                sampling = request.sampling._replace(
                    max_new_tokens=request.sampling.max_new_tokens - len(known.ids)
                )
                seed = derived_seed(request.seed, len(known.ids))  # the same would repeat its draws
                request = Request(request.key, request.context + known.ids, seed, sampling)
            self._sent[request.key] = call
            requests.append(request)
        self._unsent = []
        return requests


def _record(call: _Call, new: Completion) -> Completion:
    old = call.work.transcript.get(call.name, _NOTHING)
    whole = Completion(
        old.ids + new.ids, old.logprobs + new.logprobs, old.versions + new.versions, new.finish_reason
    )
    call.work.transcript[call.name] = whole
    return whole
