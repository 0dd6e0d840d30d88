"""The manual's snippets and the demo run, its links lead somewhere, and its API reference is current."""

import multiprocessing
import pathlib
import re
import runpy
import sys

import pytest

CHECKOUT = pathlib.Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def without_blocks(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def run_as_main(path):
    """In a fork, since a program may turn on the alias or leave other marks on its process."""

    def run():
        sys.argv = [str(path)]
        runpy.run_path(str(path), run_name="__main__")

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(600)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.slow
@every_page
def test_snippets_run(page):
    """A page's `python` blocks are one program. Those fenced as `py` need other hardware, and are only compiled."""
    for block in blocks(page, "py"):
        compile(block, page.name, "exec")
    pathlib.Path("snippets.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    run_as_main("snippets.py")


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", without_blocks(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", without_blocks(target))
            assert anchor in [re.sub(r"[^\w\- ]", "", it).lower().replace(" ", "-") for it in headings], link


def test_the_api_reference_is_current():
    script = runpy.run_path(str(CHECKOUT / "docs" / "build_api.py"))
    is_current = script["build"]() == script["PAGE"].read_text(encoding="utf-8")
    assert is_current, "Run `python docs/build_api.py`."


@pytest.mark.slow
def test_the_demo_reaches_97_percent(capfd):
    run_as_main(CHECKOUT / "examples" / "digits.py")
    assert float(re.search(r"Test accuracy: ([\d.]+)%", capfd.readouterr().out)[1]) >= 97
