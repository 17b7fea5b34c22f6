"""A run's config as trackers and the report show it, with nothing secret in it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

_HIDDEN = "***"
# It matches judge_key, apiKey and HF_TOKEN, and not max_new_tokens or tokenizer.
_SECRET_NAME = re.compile(
    r"((api|access|private|_).?key|token|secret|passw(or)?d|credential|auth|authorization)(\b|_)",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 6


def read_parameters(config: Path) -> dict[str, Any]:
    """By dotted key."""
    return dict(_flat(public_config(yaml.safe_load(config.read_text()))))


def public_config(tree: dict[str, Any]) -> dict[str, Any]:
    """The slurm section is left out, since its shell commands are where keys get exported."""
    return {name: _censored(node) for name, node in tree.items() if name not in ("slurm", "tracking")}


def without_secrets(text: str) -> str:
    """Hides a URL's user, password and query, and the values of variables that are named like secrets."""
    text = re.sub(r"(?<=://)[^/\s]*@", f"{_HIDDEN}@", text)
    text = re.sub(r"\?[\w.-]+=\S+", f"?{_HIDDEN}", text)
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, _HIDDEN)
    return text


def _censored(node: Any) -> Any:
    if isinstance(node, dict):
        return {
            name: _HIDDEN if _SECRET_NAME.search(str(name)) else _censored(child)
            for name, child in node.items()
        }
    if isinstance(node, list):
        return list(map(_censored, node))
    if not isinstance(node, str):
        return node
    return (
        _HIDDEN if any(map(_SECRET_NAME.search, re.findall(r"(\w{1,64})=", node))) else without_secrets(node)
    )


def _flat(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict | list) and node:
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _flat(child, (*path, str(name)))
    else:
        yield ".".join(path), node
