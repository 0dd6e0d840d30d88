"""`fulmen report`: one page with the curves and a table of runs, which needs no network."""

import argparse
import sys

from fulmen.history.report import page_of
from fulmen.history.search import find_runs
from fulmen.names.paths import collector_paused
from fulmen.storage import files


def main(arguments: list[str]) -> int:
    """The status is 1 if no page could be written."""
    parser = argparse.ArgumentParser(prog="fulmen report", description="Write one web page that compares runs.")
    add = parser.add_argument
    add("folders", nargs="*", default=["."], metavar="DIR", help="where to look for runs (default: the current folder)")
    add("-o", "--output", default="report.html", help="the file to write (default: %(default)s)")
    options = parser.parse_args(arguments)
    try:
        if not (found := find_runs(options.folders)):
            raise ValueError(f"there are no runs below {', '.join(options.folders)}.")
        with collector_paused():
            page = page_of(found)
        with files.atomic_write(options.output) as file:
            file.write(page.encode(errors="replace"))
    except (OSError, ValueError) as error:
        print(f"fulmen report: {error}", file=sys.stderr)
        return 1
    print(f"Wrote {options.output}.")
    return 0
