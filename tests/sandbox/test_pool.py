import contextlib
import dataclasses
import itertools
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from megarl.config.sandbox import SandboxConfig
from megarl.errors import UserError
from megarl.sandbox import Pool, Suite, jobs
from tests.sandbox.processes import descendants, running, wait_until

ECHO = Suite.stdio([("1", "1")])
TWO_TESTS = Suite.stdio([("1", "1"), ("2", "2")])
# Its verdict differs each time that it really runs.
RANDOM = "import os; raise ValueError(os.urandom(8).hex())"
SLEEPER = "import os, time; os.fork(); time.sleep(25)"
ONE_WORKER = SandboxConfig(workers=1)


def worker_process(before):
    (worker,) = set(psutil.Process().children()) - before
    return worker


def test_identical_work_is_graded_once(pool):
    pool.submit("import time; time.sleep(0.1)", ECHO)
    merged = [pool.submit(RANDOM, Suite.stdio([("1", "1")])) for _ in range(3)]
    assert not merged[0].cancel()
    assert len({future.result() for future in [*merged, pool.submit(RANDOM, ECHO)]}) == 1
    assert pool.submit(RANDOM, ECHO).result() == merged[0].result()
    assert pool.submit(RANDOM, Suite.stdio([("1", "2")])).result() != merged[0].result()
    assert pool.submit(RANDOM, dataclasses.replace(ECHO, cpu_seconds=5)).result() != merged[0].result()
    assert pool.submit(RANDOM, ECHO, all_tests=True).result() != merged[0].result()


def test_the_cache_is_bounded_and_holds_no_timeouts(monkeypatch):
    monkeypatch.setattr(jobs, "_CACHED_VERDICTS", 1)
    with Pool(SandboxConfig(workers=1, cpu_seconds=0.2)) as pool:
        first = pool.submit(RANDOM, ECHO).result()
        pool.submit("pass", ECHO).result()
        assert pool.submit(RANDOM, ECHO).result() != first
        assert pool.submit("while True: pass", ECHO).result().status == "timeout"
        late = ("while input() == '2': exec('while True: pass')", TWO_TESTS, True)
        assert pool.submit(*late).result().status == "wrong_answer"
        graded = pool.graded.total()
        pool.submit("while True: pass", ECHO).result()
        pool.submit(*late).result()
        assert pool.graded.total() == graded + 2


def test_a_programs_copies_in_one_group_share_even_a_timeout():
    with Pool(SandboxConfig(workers=1, cpu_seconds=0.2)) as pool:
        first = pool.submit("while True: pass", ECHO, group=1)
        assert first.result().status == "timeout"
        assert pool.submit("while True: pass", ECHO, group=1) is first
        assert pool.submit("while True: pass", ECHO, group=2) is not first


@pytest.mark.slow
def test_threads_get_their_own_verdicts_and_nothing_accumulates():
    before = descendants()
    with Pool(SandboxConfig(workers=2)) as pool, ThreadPoolExecutor(8) as threads:

        def status(number):
            suite = Suite.calls("f", [([], [number - number % 2])])
            return pool.submit(f"def f(): return {number}", suite).result().status

        assert list(threads.map(status, range(100))) == ["passed", "wrong_answer"] * 50
        # Each worker, two processes for each of its cells, and perhaps a waiting checker.
        wait_until(lambda: 10 <= len(descendants() - before) <= 12)
        workers = set(psutil.Process().children()) - before
        wait_until(lambda: all(process.num_fds() < 10 for process in workers))


@pytest.mark.parametrize("victim", ["worker", "cells"])
def test_work_is_retried_when_a_worker_dies(victim):
    before = descendants()
    with Pool(ONE_WORKER) as pool:
        worker = worker_process(before)
        cells = [warden for keeper in worker.children() for warden in keeper.children()]
        future = pool.submit("import time; time.sleep(1); print(1)", ECHO)
        wait_until(lambda: any(warden.children() for warden in cells))
        for process in [worker] if victim == "worker" else cells:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        assert future.result().status == "passed"
        assert worker_process(before) != worker


def test_a_runtime_that_keeps_failing_is_an_error_and_is_not_cached(launch_with, tmp_path):
    broken = tmp_path / "broken"
    script = f'test -e {broken} && echo "no such image" >&2 && exit 1; exec "$@"'
    launch_with(lambda python: ["/bin/sh", "-c", script, "sh", *python])
    before = descendants()
    with Pool(ONE_WORKER) as pool:
        broken.touch()
        worker_process(before).kill()
        with pytest.raises(UserError, match="no such image"):
            pool.submit("print(1)", ECHO).result()
        broken.unlink()
        assert pool.submit("print(1)", ECHO).result().status == "passed"


def test_close_ends_running_and_queued_work():
    before = descendants()
    with Pool(ONE_WORKER) as pool:
        idle = len(descendants())
        futures = [pool.submit(f"{SLEEPER} # {number}", ECHO) for number in range(3)]
        wait_until(lambda: len(descendants()) == idle + 2)
        started = descendants() - before
    assert not any(map(running, started))
    assert [type(future.exception(timeout=0)) for future in futures] == [jobs.PoolClosed] * 3
    with pytest.raises(RuntimeError, match="closed"):
        pool.submit("pass", ECHO)


def test_a_runtime_that_fails_once_is_tried_again(launch_with, tmp_path):
    launch_with(
        lambda python: ["/bin/sh", "-c", f'/bin/mkdir {tmp_path}/tried && exit 1; exec "$@"', "sh", *python]
    )
    with Pool(ONE_WORKER) as pool:
        assert pool.submit("print(1)", ECHO).result().status == "passed"


def test_neither_a_slow_program_nor_an_idle_pool_is_taken_for_dead():
    before = descendants()
    with Pool(SandboxConfig(workers=1, silence_seconds=4)) as pool:
        worker = worker_process(before)
        time.sleep(8.5)
        assert pool.submit("import time; time.sleep(4.5); print(1)", ECHO).result().status == "passed"
        assert worker_process(before) == worker


def test_nothing_outlives_a_killed_owner(configure):
    name = uuid.uuid4().hex[:12]
    program = (
        f"import ctypes; ctypes.CDLL(None).prctl(15, b'{name}'); import os, time; os.fork(); time.sleep(100)"
    )
    script = f"""
from megarl.config.sandbox import SandboxConfig
from megarl.sandbox import Pool, Suite
pool = Pool(SandboxConfig.model_validate_json({configure(wall_seconds=100).model_dump_json()!r}))
pool.submit({program!r}, Suite.stdio([('', '1')])).result()
"""
    with subprocess.Popen([sys.executable, "-c", script]) as owner:
        try:
            sleeper = wait_until(
                lambda: [p for p in psutil.process_iter(["name"]) if p.info["name"] == name]
            )[0]
            # A container's processes need not descend from the command that started it.
            first = psutil.Process(owner.pid)
            roots = [first, *(p for p in sleeper.parents() if p.create_time() >= first.create_time())]
            started = {process for root in roots for process in [root, *root.children(recursive=True)]}
        finally:
            owner.kill()
    assert len(started) >= 7
    wait_until(lambda: not any(map(running, started)))


def test_a_waiting_checker_that_is_killed_costs_no_program_its_reward():
    before, suite = descendants(), Suite.calls("f", [([], [0])])
    with Pool(ONE_WORKER) as pool:
        idle, numbers = descendants() - before, itertools.count()

        def grade_and_find_checker():
            assert pool.submit(f"f = int # {next(numbers)}", suite).result().status == "passed"
            return descendants() - before - idle

        (checker,) = wait_until(grade_and_find_checker)
        checker.kill()
        assert pool.submit("f = int", suite).result().status == "passed"
