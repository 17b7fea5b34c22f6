"""Finds the final answer in a worked solution."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
# Markdown headings also start with ####. They begin with a word or a list's number, and text follows them.
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*+((?!\d+[.)] +[^\W\d])(?!\**[^\W\d])\S[^\n]*|\w+(?=\W*\Z))")
_PHRASE = re.compile(r"final answer(?: is)?|the answer is|answer(?=\**:)", re.IGNORECASE)
_AFTER_PHRASE = re.compile(r"(?:[\s:]|\$\$|\\\[)*+(.*?)(?:[.!](?:\s|$)|\n|$)")


def final_answer(text: str) -> str | None:
    """The last boxed answer, else the last in answer tags, after `####`, or after a final-answer phrase."""
    for find in (boxed, _tagged, _after_hashes, _after_phrase):
        if (answer := find(text)) is not None:
            return answer.strip().removesuffix(".") or None
    return None


def after_thinking(completion: str, starts_thinking: bool) -> str:
    """What a model tries out while it thinks is not its answer."""
    _, closed, rest = completion.rpartition("</think>")
    return "" if starts_thinking and not closed else rest.partition("<think>")[0]


def closing_brace(text: str, start: int, end: int) -> int | None:
    """The place of the brace that closes one opened just before `start`."""
    depth = 1
    for brace in _BRACE.finditer(text, start, end):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def boxed(text: str) -> str | None:
    """A box that is never closed was cut off, so the one before it counts."""
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        if (close := closing_brace(text, box.end(), end)) is not None:
            return text[box.end() : close]
        end = box.start()
    return None


def _tagged(text: str) -> str | None:
    _, opened, inside = text.rpartition("</answer>")[0].rpartition("<answer>")
    return inside if opened else None


def _after_hashes(text: str) -> str | None:
    return found[-1].replace("**", "") if (found := _HASHES.findall(text)) else None


def _after_phrase(text: str) -> str | None:
    if not (phrases := list(_PHRASE.finditer(text))):
        return None
    sentence = _AFTER_PHRASE.match(text[phrases[-1].end() :].replace("**", ""))
    return sentence[1] if sentence else None
