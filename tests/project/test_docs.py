"""The manual's programs and the demo run, and its links lead somewhere."""

import re

import pytest
from manual import CHECKOUT, DOCS, blocks, follow, prose, run_as_main

PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
# tests/integrations and tests/xla follow these, since they need other packages.
FOLLOWED_ELSEWHERE = [DOCS / "guides" / "fine-tune.md", DOCS / "tpu.md"]


def pages(chosen):
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.relative_to(CHECKOUT).as_posix())


def leads_somewhere(target, anchor):
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"(?m)^#+ (.*)", prose(target))
    return anchor in [re.sub(r"[^\w\- ]", "", it).lower().replace(" ", "-") for it in headings]


@pytest.mark.slow
@pages([page for page in PAGES if blocks(page) and page not in FOLLOWED_ELSEWHERE])
def test_a_reader_can_follow_the_page(page):
    follow(page)


@pages(PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        assert leads_somewhere(page.parent / name if name else page, anchor), link


def test_pages_that_the_code_names_exist():
    sources = [*CHECKOUT.glob("src/**/*.py"), *CHECKOUT.glob("examples/*.py"), CHECKOUT / "Makefile"]
    named = {it for path in sources for it in re.findall(r"(docs/[\w/-]+\.md)#?([\w-]*)", path.read_text("utf-8"))}
    assert named
    assert [(name, anchor) for name, anchor in named if not leads_somewhere(CHECKOUT / name, anchor)] == []


@pytest.mark.slow
def test_the_demo_reaches_97_percent(capfd):
    run_as_main(CHECKOUT / "examples" / "digits.py")
    assert float(re.search(r"Test accuracy: ([\d.]+)%", capfd.readouterr().out)[1]) >= 97
