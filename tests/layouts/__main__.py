"""One rank of a launch: python -m tests.layouts MODELS RESULTS CASE..."""

import json
import sys
from itertools import groupby
from operator import call
from pathlib import Path

from megarl.runtime.placement import read_placement
from tests.layouts import evaluating, referencing, resuming, scenarios, scheduling
from tests.layouts.cases import CASES

models, results, *names = sys.argv[1:]
placement = read_placement()
known = vars(scenarios) | vars(resuming) | vars(scheduling) | vars(evaluating) | vars(referencing)


def write(name, result):
    (Path(results) / f"{name}.json").write_text(json.dumps(result, default=call))


for scenario, alike in groupby(names, lambda name: CASES[name].scenario):
    postponed = []
    for name in alike:
        print("running", name, flush=True)
        result = known[scenario](placement, Path(models), **CASES[name].arguments)
        if scenario in ("gradients", "splits"):
            postponed.append((name, result))
        elif placement.rank == 0:
            write(name, result)
    # The oracle takes as long as the trainer, so the ranks share its work and do not wait for one.
    for name, result in postponed[placement.rank :: placement.size]:
        write(name, result)
