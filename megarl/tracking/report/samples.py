"""A bounded spread of a run's sample groups, at a cost that does not grow with their file."""

import json
import mmap
from pathlib import Path
from typing import Any

from megarl.errors import UserError

MOST_GROUPS = 12
MOST_ROLLOUTS = 8


def read_samples(path: Path) -> list[dict[str, Any]]:
    """Each group gains `shown`: its rollouts from best to worst, or a spread of them."""
    if not path.exists() or not path.stat().st_size:
        return []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        whole = data.rfind(b"\n") + 1  # what follows is still being written
        starts = sorted({data.rfind(b"\n", 0, place) + 1 for place in _spread(whole, MOST_GROUPS)})
        lines = [data[start : data.find(b"\n", start)] for start in starts]
    try:
        groups = [json.loads(line) for line in lines if line.strip()]
        return [group | {"shown": _best_to_worst(group["rollouts"])} for group in groups]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} has a line that is not a sample group. Mend or remove it.") from None


def _best_to_worst(rollouts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    ranked = sorted(rollouts, key=lambda rollout: (rollout["reward"] is None, -(rollout["reward"] or 0)))
    return [ranked[place] for place in _spread(len(ranked), MOST_ROLLOUTS)]


def _spread(count: int, most: int) -> list[int]:
    """Evenly spaced places in `range(count)`, with the first and the last."""
    return sorted({(count - 1) * place // (most - 1) for place in range(most)}) if count else []
