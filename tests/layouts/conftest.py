import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.layouts.cases import CASES


def case_of(item):
    case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
    return case if isinstance(case, str) and case in CASES else None


def pytest_collection_modifyitems(items):
    """The launch of one rank leaves a core free, so other tests run while it does."""
    items.sort(key=lambda item: bool(case := case_of(item)) and CASES[case].ranks == 1)


@pytest.fixture(scope="session")
def measure(request, models, tmp_path_factory):
    """Returns a case's measurements. One launch serves all the selected cases with that many ranks."""
    results, launches = tmp_path_factory.mktemp("results"), {}
    selected = set(map(case_of, request.session.items))

    def launch(ranks):
        names = [name for name, case in CASES.items() if case.ranks == ranks and name in selected]
        if names and ranks not in launches:
            torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            command = [sys.executable, *torchrun, f"--nproc-per-node={ranks}", "-m", "tests.layouts"]
            with (results / f"{ranks}.log").open("w") as log:
                launches[ranks] = subprocess.Popen(
                    [*command, models, results, *names], cwd=Path(__file__).parents[2], stdout=log, stderr=log
                )

    def measure(case):
        launch(ranks := CASES[case].ranks)
        launches[ranks].wait(timeout=900)
        if {CASES[name].ranks for name in selected if name} <= {1, *launches}:
            launch(1)
        if not (path := results / f"{case}.json").exists():
            pytest.fail((results / f"{ranks}.log").read_text()[-12000:], pytrace=False)
        return json.loads(path.read_text())

    yield measure
    for process in launches.values():
        process.terminate()
        process.wait()


@pytest.fixture
def measured(measure, case):
    return measure(case)
