"""The programs that wait for a worker, and the verdicts already given."""

import hashlib
import threading
from collections import Counter, OrderedDict, deque
from concurrent.futures import Future
from typing import NamedTuple
from weakref import WeakValueDictionary

from megarl.sandbox.suite import Suite
from megarl.sandbox.verdict import Status, Verdict

_CACHED_VERDICTS = 65536


class PoolClosed(RuntimeError):
    def __init__(self) -> None:
        super().__init__("the sandbox pool is closed")


class Job(NamedTuple):
    key: bytes
    program: str
    suite: Suite
    all_tests: bool


class Jobs:
    """Belongs to one pool, whose image, checker and default limits never change and so are in no key."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self.graded: Counter[str | None] = Counter()
        """By node; None is the pool's own."""
        self._hits = 0
        self._changed = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._handed_back: deque[Job] = deque()
        self._unsettled: dict[bytes, Future[Verdict]] = {}
        self._cache: OrderedDict[bytes, Verdict] = OrderedDict()
        self._in_groups: WeakValueDictionary[tuple[int, bytes], Future[Verdict]] = WeakValueDictionary()

    def add(
        self, program: str | None, suite: Suite, all_tests: bool, group: int | None = None
    ) -> Future[Verdict]:
        future: Future[Verdict] = Future()
        # Several callers may share it, so none may cancel it.
        future.set_running_or_notify_cancel()
        if program is None:
            future.set_result(Verdict(Status.NO_CODE, "the completion holds no code"))
            return future
        text = program.encode(errors="surrogatepass")
        key = hashlib.sha256(suite.digest + bytes([all_tests]) + text).digest()
        with self._changed:
            if self.closed.is_set():
                raise PoolClosed
            shared = self._unsettled.get(key)
            if group is not None:
                shared = self._in_groups.get((group, key), shared)
                self._in_groups[group, key] = shared or future
            self._hits += bool(shared) or key in self._cache
            if shared:
                return shared
            if key in self._cache:
                self._cache.move_to_end(key)
                future.set_result(self._cache[key])
            else:
                self._unsettled[key] = future
                self._waiting.append(Job(key, program, suite, all_tests))
                self._changed.notify()
            return future

    def take_hits(self) -> int:
        """How many programs shared an earlier one's verdict since the last call."""
        with self._changed:
            hits, self._hits = self._hits, 0
        return hits

    def take(self, on_own_node: bool, seconds: float | None) -> Job | None:
        """None if no job comes in time."""
        # A job that was handed back stays on this node, or a dead node's workers would each try it.
        queues = [self._handed_back, self._waiting] if on_own_node else [self._waiting]
        with self._changed:
            self._changed.wait_for(lambda: self.closed.is_set() or any(queues), seconds)
            if self.closed.is_set():
                raise PoolClosed
            if not any(queues):
                return None
            job = next(filter(None, queues)).popleft()
            # This worker may have been woken for the other queue's job.
            if self._waiting:
                self._changed.notify()
            return job

    def hand_back(self, job: Job) -> None:
        with self._changed:
            self._handed_back.append(job)
            self._changed.notify_all()

    def settle(self, job: Job, result: Verdict | Exception, node: str | None = None) -> None:
        with self._changed:
            self.graded[node] += 1
            future = self._unsettled.pop(job.key, None)
            # A timeout may be the machine's load, and a script may print something else next time.
            if isinstance(result, Verdict) and not result.timed_out and job.suite.kind != "script":
                self._cache[job.key] = result
                if len(self._cache) > _CACHED_VERDICTS:
                    self._cache.popitem(last=False)
        if future and isinstance(result, Verdict):
            future.set_result(result)
        elif future and isinstance(result, Exception):
            future.set_exception(result)

    def close(self) -> bool:
        """Fails the unsettled jobs. False if it was closed already."""
        with self._changed:
            was_open = not self.closed.is_set()
            self.closed.set()
            unsettled, self._unsettled = self._unsettled, {}
            self._changed.notify_all()
        for future in unsettled.values():
            future.set_exception(PoolClosed())
        return was_open
