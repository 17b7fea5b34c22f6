"""A task whose columns and tests stay on disk, so that only the rank that grades it ever holds them."""

from functools import lru_cache
from typing import Any

from megarl.data.rows import Rows
from megarl.data.tasks import TaskMaker
from megarl.records import Task
from megarl.sandbox.suite import Suite


class LightTask(Task):
    _maker: TaskMaker
    _rows: Rows
    _position: int
    _has_suite: bool

    def __init__(self, task: Task, maker: TaskMaker, rows: Rows, position: int) -> None:
        vars(self).update(
            {name: value for name, value in vars(task).items() if name not in ("columns", "suite")}
        )
        vars(self).update(_maker=maker, _rows=rows, _position=position, _has_suite=bool(task.suite))

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def columns(self) -> dict[str, Any]:
        return self._maker.columns(self._rows[self._position])

    @property
    def suite(self) -> Suite | None:
        return _suite(self) if self._has_suite else None


@lru_cache(maxsize=4)  # a group's rollouts ask one after another
def _suite(task: LightTask) -> Suite | None:
    problem = task._maker.problem(task.columns)
    return problem.suite if problem else None
