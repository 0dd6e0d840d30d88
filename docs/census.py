"""The census of docs/packages.md: `python docs/census.py FOLDER` runs `fulmen check` on each package in `census.txt`.

It downloads their wheels into FOLDER, unless they are there. It installs nothing, and runs none of their code.
"""

import collections
import pathlib
import re
import subprocess
import sys

from fulmen.command.check import check


def wheel_of(pin, folder):
    name, version = pin.split("==")
    pattern = re.compile(re.sub(r"[-_.]", "[-_.]", name) + f"-{re.escape(version)}-", re.IGNORECASE)
    if not any(pattern.match(it.name) for it in folder.iterdir()):
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--ignore-requires-python", "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, pin], check=True)
    return next(it for it in folder.iterdir() if pattern.match(it.name))


def main(folder):
    folder.mkdir(exist_ok=True)
    lines = pathlib.Path(__file__).with_name("census.txt").read_text().splitlines()
    counts = collections.Counter()
    for pin in (line for line in lines if not line.startswith("#")):
        result = check(str(wheel_of(pin, folder)))
        kinds = {gap["kind"] for gap in result["gaps"]}
        print(pin, f"dialect {result['dialect']}" if result["uses_lightning"] else "does not import Lightning")
        for gap in result["gaps"]:
            print("    {file}:{line}: {text}".format(**gap))
        if result["uses_lightning"]:
            counts.update(["packages", f"dialect {result['dialect']}", *kinds])
            counts.update({"with every name": "missing" not in kinds, "with nothing lacking": not kinds})
    print(dict(sorted(counts.items())))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
