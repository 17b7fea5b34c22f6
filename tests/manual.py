"""Reads README.md and docs/ into blocks, tables and prose."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [body for name, body in _FENCE.findall(PAGES[page].read_text()) if name == language]


def every_block(language):
    return {f"{page}-{n}": body for page in PAGES for n, body in enumerate(blocks(page, language))}


def prose(page):
    return _FENCE.sub("", PAGES[page].read_text())


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def table_rows(page):
    """Each as a dict from its table's headings to its cells."""
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        lines = [re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines()]
        head, _, *rows = [[cell.strip() for cell in line] for line in lines]
        yield from (dict(zip(head, row, strict=True)) for row in rows)


def shell_lines(page):
    indented = re.findall(r"^    (\S.*)", prose(page), re.MULTILINE)
    return indented + [line for body in blocks(page, "sh") for line in body.replace("\\\n", " ").splitlines()]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", _FENCE.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
