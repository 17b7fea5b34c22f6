"""Warm workers behind a queue, on this node and on the job's grading nodes."""

import os
import shutil
from concurrent.futures import Future
from functools import partial
from typing import Self

from megarl.config.sandbox import SandboxConfig
from megarl.errors import UserError
from megarl.sandbox.connection import Connection, Greeting, WorkerError
from megarl.sandbox.jobs import Jobs
from megarl.sandbox.request import Terms
from megarl.sandbox.runtimes import Runtime, Unavailable, candidates, make_runtime
from megarl.sandbox.seat import Seat, Site
from megarl.sandbox.sizing import Share, assigned_nodes, other_node_workers, own_node_workers
from megarl.sandbox.slurm import grading_nodes, on_node
from megarl.sandbox.suite import Suite
from megarl.sandbox.verdict import Verdict
from megarl.sandbox.worker import capacity

_ALONE = Share()
_ISOLATION = {
    "namespaces": "each program in namespaces of its own",
    "container": "programs share their worker's container, since no namespace can be made in it",
}


class Pool:
    """Grades programs in isolation. Raises UserError where it cannot isolate.

    It is ready once one worker is up on each node. The others join as they start.
    """

    def __init__(self, config: SandboxConfig, share: Share = _ALONE) -> None:
        self._config = config
        self._terms = Terms(config)
        self._jobs = Jobs()
        self.graded, self.take_hits = self._jobs.graded, self._jobs.take_hits
        self._seats: list[Seat] = []
        nodes = assigned_nodes(grading_nodes(config), share)
        self._interrupt = os.eventfd(0)
        try:
            site, greeting, passed_over = self._choose_runtime(share)
            self.runtime, self.walls = site.runtime, greeting.walls
            self.workers = own_node_workers(config, share, *capacity.measure())
            self._fill(site, self.workers)
            elsewhere = self._join(site.runtime, nodes)
        except BaseException:
            self.close()
            raise
        image = f" with {site.runtime.image}" if site.runtime.image else ""
        self.description = (
            f"{site.runtime.name} runtime{image}, Python {greeting.python}, "
            f"workers: {', '.join([str(self.workers), *elsewhere])}; {_ISOLATION[self.walls]}; "
            "no privileges, no network, no user files, seccomp, resource limits"
        ) + "".join(f"\n  Passed over {reason}" for reason in passed_over)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self, program: str | None, suite: Suite, all_tests: bool = False, group: int | None = None
    ) -> Future[Verdict]:
        """Never blocks. `all_tests` goes on after a failure. The future raises if workers keep failing.

        While its future is held, a program's copies in a `group` share even a timeout, so none gains by luck.
        """
        return self._jobs.add(program, suite, all_tests, group)

    def close(self) -> None:
        """Ends the workers at once. Unfinished futures raise RuntimeError."""
        if self._jobs.close():
            os.eventfd_write(self._interrupt, 1)
            for seat in self._seats:
                seat.join()
            os.close(self._interrupt)

    def _choose_runtime(self, share: Share) -> tuple[Site, Greeting, list[str]]:
        """The first that really starts, and what was wrong with the installed ones before it."""
        failures = {}
        for name in candidates(self._config):
            try:
                site = Site(make_runtime(name, self._config), None, share.pools_on_node)
                greeting = self._seat(site, trial=True).greeting.result()
            except Unavailable as reason:
                failures[name] = f"{name}: {reason}."
            except WorkerError as error:
                failures[name] = f"{name}: {error}. {site.runtime.fix}"
            else:
                return site, greeting, [text for name, text in failures.items() if shutil.which(name)]
        raise UserError("\n  ".join(["The sandbox cannot isolate code here.", *failures.values()]))

    def _join(self, runtime: Runtime, nodes: dict[str, int]) -> list[str]:
        """Starts the workers of other nodes, and describes them."""
        sites = [Site(on_node(runtime, node, self._config), node, sharers) for node, sharers in nodes.items()]
        described = []
        for site, first in [(site, self._seat(site, trial=True)) for site in sites]:
            try:
                greeting = first.greeting.result()
            except WorkerError as error:
                raise UserError(f"No sandbox starts on {site.node}: {error}. {site.runtime.fix}") from None
            workers = other_node_workers(self._config, site.sharers, *greeting.room)
            self._fill(site, workers)
            unlike = "" if greeting.walls == self.walls else f" ({_ISOLATION[greeting.walls]})"
            described.append(f"{workers} on {site.node}{unlike}")
        return described

    def _fill(self, site: Site, workers: int) -> None:
        for _ in range(workers - 1):
            self._seat(site, trial=False)

    def _seat(self, site: Site, trial: bool) -> Seat:
        connect = partial(Connection, interrupt=self._interrupt, silence_seconds=self._config.silence_seconds)
        seat = Seat(site, self._jobs, self._terms, connect, trial)
        seat.start()
        self._seats.append(seat)
        return seat
