"""What the Markdown files point at exists."""

import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/README.md")])
SOURCES = "api|bench|datasets|deploy|openapi|protocol|queue|runtime|sdk|service|src|tests|web|worker"


@cache
def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", re.sub(r"\]\([^)]*\)", "]", prose(page)), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file, and its anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def test_every_link_leads_to_a_file_and_a_heading():
    every = [(page, *link) for page in PAGES for link in links(page)]
    assert len(every) > 300
    broken = [
        f"{page.relative_to(ROOT)}: {target.name}#{anchor}"
        for page, target, anchor in every
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_is_linked_from_another():
    linked = {target for page in PAGES for target, _ in links(page) if target != page}
    unlinked = [page for page in PAGES if not {page, page.parent} & linked]
    assert unlinked == [ROOT / "README.md"]


def test_every_source_file_that_is_named_exists():
    named = {path for page in PAGES for path in re.findall(rf"`((?:{SOURCES})/[\w./-]+)`", prose(page))}
    assert len(named) > 30
    assert [path for path in sorted(named) if not (ROOT / path).exists()] == []
