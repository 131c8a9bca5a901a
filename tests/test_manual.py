"""The README leads to the whole manual. `./dev lint` checks the links within it, and its examples are doctests."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
LINKED = set(re.findall(r"\]\(([^)#:]+)[)#]", (ROOT / "README.md").read_text("utf-8")))


def test_the_readme_links_to_every_page():
    pages = {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")} - {"docs/index.md"}
    assert pages - LINKED == set()


def test_every_link_in_the_readme_leads_to_a_file():
    assert [link for link in LINKED if not (ROOT / link).is_file()] == []
