"""Has all engines sample and grade until a step has its groups."""

from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import NamedTuple

from megarl.config.schema import Config
from megarl.records import Draw, Group
from megarl.rollout.desk import Desk, Station, Transcript
from megarl.rollout.engine import Sampling
from megarl.rollout.schedule import Assignment, Schedule
from megarl.runtime.background import in_background
from megarl.runtime.pulse import PULSE, Phase, StoppedError
from megarl.runtime.world import World
from megarl.tracking.tally import Tally

_STEPS_BETWEEN_REPORTS = 16


class Carried(NamedTuple):
    """A draw that one step leaves to the next, as a checkpoint has it."""

    number: int
    engine: int | None  # None while it waits for one
    version: int


@dataclass(frozen=True)
class Collector:
    desk: Desk
    schedule: Schedule
    world: World
    ranks_per_engine: int
    ready_engine: Callable[[], None]

    def collect(
        self, wanted: int, take: Callable[[int], Sequence[Draw]], version: int, tally: Tally
    ) -> list[Group]:
        """A collective. Each of the `wanted` graded groups is returned on exactly one rank.

        This is the one place where a run gives up its work when it is asked to stop.
        """
        self.ready_engine()
        PULSE.enter(Phase.GENERATE)
        self.schedule.top_up(wanted, take)
        try:
            chosen = self._generate(wanted, version)
        except StoppedError:
            self.desk.pause()
            raise
        self.desk.pause()
        tally.end_phase("generate")
        PULSE.enter(Phase.GRADE)
        waits = self.desk.hand_in(chosen)
        graded = in_background(lambda: [wait() for wait in waits])
        while not PULSE.stop and not futures.wait([graded], timeout=0.2).done:
            pass
        tally.end_phase("grade")
        self._gather_unless_stopped(None)  # before any result is read: the signal may have killed the graders
        PULSE.enter(Phase.TRAIN)
        return graded.result()

    def carried(self) -> list[Carried]:
        assigned = [Carried(a.draw.number, a.engine, a.version) for a in self.schedule.assigned.values()]
        return assigned + [Carried(draw.number, None, 0) for draw in self.schedule.waiting]

    def take_up(
        self,
        carried: Sequence[Carried],
        draw_of: Callable[[int], Draw],
        transcript_of: Callable[[int], Transcript],
        version: int,
    ) -> None:
        """Goes on with a checkpoint's draws. Those that a changed config has no room for start again."""
        schedule, engines = self.schedule, self.world.size // self.ranks_per_engine
        for entry in carried:
            assignment = Assignment(draw_of(entry.number), (entry.engine or 0) % engines, entry.version)
            has_room = not schedule.waiting and len(schedule.assigned) < schedule.spare
            if entry.engine is not None and has_room and schedule.may_carry(assignment, version):
                schedule.assigned[entry.number] = assignment
                if self._is_own(assignment):
                    self.desk.start(assignment.draw, transcript_of(entry.number))
            else:
                schedule.waiting.append(assignment.draw)

    def _generate(self, wanted: int, version: int) -> list[int]:
        desk, schedule = self.desk, self.schedule
        desk.run_pipelines()  # after a resume, this replays the transcripts
        while True:
            reports = self._gather_unless_stopped((desk.unfinished, desk.finished))
            loads, finished = zip(*reports[:: self.ranks_per_engine], strict=True)
            if chosen := schedule.choose(wanted, set().union(*finished), version):
                return chosen
            for assignment in filter(self._is_own, schedule.deal(wanted, loads, version)):
                desk.start(assignment.draw, {})
            desk.advance(None if schedule.needs_all(wanted) else _STEPS_BETWEEN_REPORTS)

    def _is_own(self, assignment: Assignment) -> bool:
        return assignment.engine * self.ranks_per_engine == self.world.rank

    def _gather_unless_stopped[T](self, message: T) -> list[T]:
        reports = self.world.gather((PULSE.stop, message))
        if stop := next((stop for stop, _ in reports if stop), None):
            raise StoppedError(stop)
        return [message for _, message in reports]


def new_collector(
    config: Config,
    station: Station,
    world: World,
    ready_engine: Callable[[], None],
    sampling: Sampling,
    samples: int,
    max_staleness: int = 0,
) -> Collector:
    """Collectors may share a station, since each leaves its engine empty."""
    rollout = config.rollout
    spare = rollout.prompts_per_step if max_staleness else 0
    return Collector(
        Desk(station, sampling, samples, config.run.stall_minutes),
        Schedule(max_staleness, spare, samples, rollout.max_concurrent),
        world,
        rollout.tensor_parallel,
        ready_engine,
    )


def tally_groups(groups: Iterable[Group], tally: Tally) -> None:
    for task, rollout in ((group.draw.task, rollout) for group in groups for rollout in group.rollouts):
        tally.add("tokens/total", len(task.prompt_ids) + rollout.length)
        tally.average("rollout/length", len(rollout.completion_ids))
        tally.average("rollout/inserted", rollout.length - len(rollout.completion_ids))
        tally.average("rollout/truncated", rollout.finish_reason == "length")
        tally.add("rollout/unrewarded", rollout.reward is None)
        tally.average("reward/mean", rollout.reward or 0.0, count=rollout.reward is not None)
        for name, score in (rollout.extras | rollout.scores).items():
            if isinstance(score, int | float):
                tally.average(f"reward/{name}/mean", score)
        for name, status in rollout.statuses.items():
            tally.add(f"reward/{name}/{status}", 1)
