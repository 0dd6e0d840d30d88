"""Follows a page of the manual as its reader would. docs/contributing.md says what each kind of block means."""

import multiprocessing
import os
import pathlib
import re
import runpy
import subprocess
import sys

CHECKOUT = pathlib.Path(__file__).parents[2]
DOCS = CHECKOUT / "docs"
_BLOCK = re.compile(r'(?ms)^```(\w*)(?: title="(.+?)")?\n(.*?)^```')


def blocks(page):
    """The language, file name and text of each block."""
    return _BLOCK.findall(page.read_text(encoding="utf-8"))


def prose(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))


def run_as_main(path):
    """In a fork, since a program may turn on the alias or leave other marks on its process."""

    def run():
        sys.argv = [str(path)]
        sys.path.insert(0, os.getcwd())
        runpy.run_path(str(path), run_name="__main__")

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(600)
    child.kill()
    assert child.exitcode == 0


def _shape(text):
    """Numbers and the widths of columns differ between machines."""
    return re.sub(r"[\s─-]+", "", re.sub(r"\d+(\.\d+)?(e[-+]\d+)?", "0", text))


def _type_in(session):
    variables = os.environ | {"PATH": f"{pathlib.Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", session):
        # With a command after it, the shell outlives a program that is killed, and reports that.
        ran = subprocess.run(
            ["bash", "-ec", f"{command}; exit"], env=variables, capture_output=True, text=True, timeout=600
        )
        output, last_line = ran.stdout + ran.stderr, shown.strip().rpartition("\n")[2]
        assert ran.returncode == (137 if last_line == "Killed" else 0), f"{command}\n{output}"
        assert last_line == "..." or _shape(last_line) in _shape(output), f"{command}\n{output}"


def follow(page):
    """Save the page's files and type its commands, in order. Then run its other Python blocks as one program."""
    snippets = []
    for language, name, text in blocks(page):
        if name:
            with open(name, "a", encoding="utf-8") as file:
                file.write(text)
        elif language == "console":
            _type_in(text)
        elif language == "python":
            snippets.append(text)
    if snippets:
        pathlib.Path("snippets.py").write_text("\n".join(snippets), encoding="utf-8")
        run_as_main("snippets.py")
