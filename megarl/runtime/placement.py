"""What torchrun says about this process."""

import os
import resource
from pathlib import Path
from typing import NamedTuple

CALL_VARIABLE = "MEGARL_CALL"


class Placement(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def attempt_name() -> str:
    """One torchrun may restart its ranks, and a script may call the Python API several times."""
    return f"megarl-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}-{os.environ.get(CALL_VARIABLE)}"


def read_placement() -> Placement:
    """Call it before vLLM starts, which overwrites LOCAL_WORLD_SIZE."""
    if not under_torchrun():
        return Placement()
    return Placement(
        *(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    )


def allow_many_files() -> None:
    """The usual limit is 1,024. A gloo group has a socket for every peer, and data a file for every shard."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def is_first_to_fail() -> bool:
    """True for one rank of a node. The others fail for the same reason, or because that one is gone."""
    if not (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return True
    try:
        (Path(error_file).parents[1] / f"{attempt_name()}-failed").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
