"""The manual's links, paths and lengths."""

import collections
import json
import re

import pytest

from tests.docs.pages import GUIDE, PAGES, fenced, prose, text
from tests.support.process import ROOT


def anchors(page):
    """The headings' anchors, as GitHub makes them."""
    seen, found = collections.Counter(), set()
    for heading in re.findall(r"(?m)^#+ (.*)", prose(page)):
        slug = re.sub(r"[^\w\- ]", "", re.sub(r"\]\(.*?\)", "", heading).lower()).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
    return target.exists() and (not anchor or (target.suffix == ".md" and anchor in anchors(target)))


@pytest.mark.parametrize("page", PAGES)
def test_every_relative_link_resolves(page):
    links = re.findall(r'(?:\]\(|\b(?:src|srcset|href)=")([^)"\s]+)', prose(page))
    assert [link for link in links if "://" not in link and not resolves(page, link)] == []


@pytest.mark.parametrize("page", PAGES)
def test_every_file_that_a_page_names_exists(page):
    paths = re.findall(r"(?<![\w./-])(?:quantlib|modules|recipes|tests|docs|\.ci)/[\w./*-]*\w", text(page))
    assert [path for path in paths if not any(ROOT.glob(path))] == []


@pytest.mark.parametrize("page", PAGES)
def test_every_block_names_its_language(page):
    """An example that is fenced in another way would not be run."""
    assert {language for language, _ in fenced(page)} <= {"python", "sh", "text", "json", "yaml", "toml"}


def words(page):
    return len(text(page).split())


@pytest.mark.parametrize("page", GUIDE)
def test_a_page_of_the_guide_is_short_and_ends_with_at_most_five_caveats(page):
    assert words(page) < 1_000
    _, heading, caveats = prose(page).partition("\n## Caveats\n")
    assert heading
    assert "\n#" not in caveats
    assert 1 <= len(re.findall(r"(?m)^\s*(?:[-*]|\d+\.) ", caveats)) <= 5


def test_the_guide_the_readme_and_the_design_page_are_short_together():
    assert sum(map(words, [*GUIDE, "README.md", "docs/design.md"])) < 12_000


def test_the_break_even_sizes_are_the_shipped_ones():
    section = prose("docs/reference/formats.md").partition("### Break-even sizes")[2]
    stated = {name: int(size.replace(",", "")) for name, size in re.findall(r"\| `(\w+)` \|.*\| ([\d,]+) \|", section)}
    assert stated == json.loads(text("quantlib/tuning/tables/sm_90.json"))["triangle_break_even"]
