"""Feeds random files to the loaders, under a cap on memory and time.

`python tests/storage/fuzz_loaders.py FIRST_SEED COUNT` runs it for longer than the tests do. Run it in an empty folder.
"""

import collections
import contextlib
import fractions
import io
import multiprocessing
import pathlib
import pickle
import random
import resource
import signal
import sys
import warnings
import zipfile

import numpy as np
import omegaconf
import psutil
import torch

from fulmen._torch import private
from fulmen.storage import hparams_files, pickling, serialization

MEGABYTE = 2**20
SECONDS_PER_FILE = 10  # of processor time
NAMES = sorted(
    {
        *(f"{module}.{name}" for module, names in pickling._ORDINARY.items() for name in names.split()),
        *(it for it in private.safe_globals() if not it.startswith(("torch.cuda", "torch.distributed", "torch._dyn"))),
        *pickling._STAND_INS,
    }
)
FAVOURITES = ["builtins.range", "builtins.bytearray", "collections.deque", "builtins.set", "torch.Size"]
ATOMS = [0, 1, -1, 7, 10**5, 10**9, 10**12, 2**70, 0.5, None, True, "", "O8", "V99999999", "1e999999999", "hex", b"ab"]
SOUND = {
    "state_dict": torch.nn.BatchNorm1d(2).state_dict(),
    "values": [np.arange(3), np.array([None, 1]), np.float32(1), range(4), collections.deque([1], 2), {(1, 2)}],
    "more": [fractions.Fraction(1, 3), pathlib.Path("a"), bytearray(b"x"), torch.eye(2).to_sparse()],
    "config": omegaconf.OmegaConf.create({"a": 1, "b": ["${a}", {"c": "${..0}"}]}),
}
YAML_WORDS = [
    *(
        "a: ",
        "b: ",
        "\n",
        "\n  ",
        "- ",
        "[",
        "]",
        "{",
        "}",
        ", ",
        "&x ",
        "*x ",
        "&y ",
        "*y ",
        "<<: ",
        "? ",
        "1",
        "1e-3",
    ),
    *("'${a}'", "'${b}${b}'", "'${eval:1}'", "!!set ", "!!binary ", "!!int ", "!!python/tuple ", "2020-13-45", "1:2:3"),
    *("!!python/name:os.system ", "!!python/object:argparse.Namespace ", "!!python/object/apply:pathlib.Path "),
]
CSV_WORDS = ["key,value\n", "a", ",", ";", "\n", "\r", '"', "'", "[" * 300, "-" * 9000, "1", "{[]}", "\0", "9" * 5000]


def pushed(value):
    return pickle.dumps(value, 2)[2:-1]


def expression(rng, depth):
    """Pickle instructions that leave one value on the stack: calls of allowed names, with arguments of any kind."""
    kind = rng.randrange(8) if depth else 0
    parts = [expression(rng, depth - 1) for _ in range(rng.randrange(3) if kind else 0)]
    name = b"c%s\n%s\n" % tuple(rng.choice(rng.choice([NAMES, FAVOURITES])).encode().rsplit(b".", 1))
    if kind == 0:
        return rng.choice([pushed(rng.choice(ATOMS))] * 5 + [name])
    if kind == 1:
        return b"(" + b"".join(parts) + rng.choice([b"t", b"l", b"d", b"\x91"])
    if kind == 2:  # a tuple that holds the one before twice, again and again
        return expression(rng, depth - 1) + rng.choice([b"2\x86", b"\x85"]) * rng.choice([1, 20, 64, 5000])
    call = name + b"(" + b"".join(parts) + b"t" + rng.choice([b"R", b"R", b"\x81"])
    return call + (expression(rng, depth - 1) + b"b" if kind == 3 else b"")


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start, other = rng.randrange(len(data)), rng.randrange(len(data))
        data[start : start + rng.randrange(4)] = rng.choice(
            [rng.randbytes(1), data[other : other + rng.randrange(30)], pushed(rng.choice(ATOMS)), b"\xff\xff\xff\x7f"]
        )
    return bytes(data)


def saved(**options):
    torch.save(SOUND, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def with_pickle(archive, change):
    """The archive with another pickle in it, under sound checksums."""
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith("data.pkl") else old.read(name))
    return buffer.getvalue()


def read_hparams(path):
    dict(hparams_files.read_hparams_file(path, trusted=False))


def random_file(rng, zipped, unzipped):
    """A name, the bytes, and the function that reads them."""
    kind = rng.randrange(10)
    if kind < 4:
        data = with_pickle(zipped, lambda _: b"\x80\x02" + expression(rng, 3) + b".")
    elif kind < 6:
        data = with_pickle(zipped, lambda old: mutated(rng, old))
    elif kind < 8:
        data = mutated(rng, zipped if kind == 6 else unzipped)
    else:
        name, words = ("random.yaml", YAML_WORDS) if kind == 8 else ("random.csv", CSV_WORDS)
        return name, "".join(rng.choices(words, k=rng.randint(1, 12))).encode(), read_hparams
    return "random.ckpt", data, rng.choice([serialization.load, serialization.load, serialization.load_outline])


def capped(function):
    """Call a function in a child with 512 MB to spare. Returns the exit code, which is 0 if it used under 200 MB."""

    def child():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 512 * MEGABYTE,) * 2)
        signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_FILE)
        before = psutil.Process().memory_info().rss
        function()
        assert psutil.Process().memory_info().rss - before < 200 * MEGABYTE

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    return process.exitcode


def fuzz(seeds):
    """Returns None, or the seed whose file crashed a loader, ran into a cap, or was refused without its name."""
    current, sound = multiprocessing.Value("q"), (saved(), saved(_use_new_zipfile_serialization=False))

    def read_all():
        warnings.simplefilter("ignore")
        for current.value in seeds:
            name, data, read = random_file(random.Random(current.value), *sound)
            pathlib.Path(name).write_bytes(data)
            signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_FILE)
            try:
                read(name)
            except Exception as error:
                is_lookup = isinstance(error, omegaconf.errors.InterpolationResolutionError)  # the caller's reading
                assert is_lookup or name in str(error), "the error does not name the file"
                assert not isinstance(error, MemoryError) and "allocate" not in str(error)

    return None if capped(read_all) == 0 else current.value


if __name__ == "__main__":
    first, last = int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])
    with contextlib.suppress(KeyboardInterrupt):
        while (failed := fuzz(range(first, last))) is not None:
            print(f"Seed {failed} fails.", flush=True)
            first = failed + 1
