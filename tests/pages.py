"""Parses the project's Markdown pages. Each `page` is a path relative to the project root."""

import re
from dataclasses import dataclass
from itertools import pairwise

from markdown_it import MarkdownIt

from tests.shell import ROOT

PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "*/README.md", "docs/**/*.md")
    for path in ROOT.glob(pattern)
    if not path.parent.name.startswith(".")
)


@dataclass
class CodeBlock:
    code: str
    line_offset: int
    """The number of lines in the page before the code."""
    not_run: bool
    """Whether `<!-- not run -->` directly precedes the block."""


def list_code_blocks(page, language):
    """Return the fenced code blocks of `page` whose info string is `language`."""
    return [
        CodeBlock(token.content, token.map[0] + 1, "<!-- not run -->" in previous.content)
        for previous, token in pairwise(_parse_tokens(page))
        if token.type == "fence" and token.info == language
    ]


def list_links(page):
    """Return the target of each link and image in `page`."""
    return [
        child.attrGet("href") or child.attrGet("src")
        for token in _parse_tokens(page)
        for child in token.children or ()
        if child.type in ("link_open", "image")
    ]


def collect_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    return {
        re.sub(r"[^\w -]", "", text.content.lower()).replace(" ", "-")
        for opening, text in pairwise(_parse_tokens(page))
        if opening.type == "heading_open"
    }


def _parse_tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))
