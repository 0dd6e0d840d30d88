"""A stranger's file runs no code and fills no memory, and files that people edited read as they see them."""

import codecs
import collections
import csv
import decimal
import fractions
import os
import pathlib
import zipfile
from collections.abc import Callable
from typing import Any

import fuzz_loaders
import numpy as np
import pytest
import torch
from omegaconf import DictConfig, OmegaConf

import fulmen as L
from fulmen.command import inspect
from fulmen.loggers import CSVLogger
from fulmen.storage import hparams_files, serialization, shards
from fulmen.storage.limits import TooLargeError

CLI = {"_instantiator": "lightning.pytorch.cli.instantiate_module"}
POPEN = {"class_path": "torch.utils.collect_env.subprocess.Popen", "init_args": {"args": ["touch", "marker"]}}


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class Tokenizer:
    pass


class Letters(Tokenizer):
    pass


class Marks:
    def __init__(self):
        pathlib.Path("marker").touch()


class Open(L.LightningModule):
    def __init__(self, **given):
        super().__init__()
        self.given = given


class Typed(L.LightningModule):
    def __init__(self, anything: Any = None, act: Callable = torch.relu, tokenizer: Tokenizer | None = None):
        super().__init__()
        self.given = anything, act, tokenizer


def checkpoint(hparams=None, **entries):
    torch.save({"state_dict": {}, "hyper_parameters": hparams or {}, **entries}, "a.ckpt")
    return "a.ckpt"


def doubled(times, make=lambda value: [value, value]):
    value = 0
    for _ in range(times):
        value = make(value)
    return value


def chain(length):
    return {"v0": "x"} | {f"v{n}": f"${{v{n - 1}}}${{v{n - 1}}}" for n in range(1, length)}


BOMBS = {
    "range": lambda: Call(collections.deque, range(10**9)),
    "nested range": lambda: Call(collections.OrderedDict, [range(10**9)]),
    "exponent": lambda: Call(fractions.Fraction, "1e999999999"),
    "decimal": lambda: Call(int, decimal.Decimal("1e999999999")),
    "bytes": lambda: Call(bytearray, 10**10),
    "empty tensor": lambda: Call(torch.FloatTensor, 10**10),
    "stride of zero": lambda: torch.zeros(1).expand(10**11),
    "rows": lambda: Call(set, torch.empty(10**9, device="meta")),
    "encoding": lambda: doubled(40, lambda value: Call(codecs.encode, value or b"a", "hex")),
    "references": lambda: doubled(60),
    "hash": lambda: Call(set, [doubled(60, lambda value: (value, value))]),
    "dtype": lambda: Call(np.dtype, "(99999,99999)f8"),
    "interpolations": lambda: OmegaConf.create(chain(40)),
}


@pytest.mark.slow
@pytest.mark.parametrize("bomb", BOMBS)
def test_a_checkpoint_that_would_expand_is_refused_by_name(bomb):
    path = checkpoint({"lr": BOMBS[bomb]()})

    def load():
        with pytest.raises(Exception, match=r"a\.ckpt.*weights_only=False"):
            Open.load_from_checkpoint(path)

    assert fuzz_loaders.capped(load) == 0


def test_a_compressed_checkpoint_loads_up_to_the_limit():
    for name, size in (("small.ckpt", 2**20), ("large.ckpt", 2**27)):
        torch.save(torch.zeros(size, dtype=torch.uint8), "plain.ckpt")
        with zipfile.ZipFile("plain.ckpt") as old, zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as new:
            for member in old.namelist():
                new.writestr(member, old.read(member))
    assert len(serialization.load("small.ckpt")) == 2**20
    with pytest.raises(TooLargeError, match=r"large\.ckpt.*MiB"):
        serialization.load("large.ckpt")


def test_real_sharing_is_far_from_the_limits():
    layer = torch.nn.Linear(1000, 1000)
    tied = torch.nn.ModuleList([layer] * 200).state_dict()
    values = [range(10**9), [[0] * 100] * 1000, torch.arange(512).expand(64, -1), torch.empty(10**10, device="meta")]
    assert serialization.load(checkpoint({"values": values}, state_dict=tied))["hyper_parameters"]["values"][0][-1] > 0


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(f"v{n}: &v{n} [{', '.join([f'*v{n - 1}' if n else '0'] * 10)}]" for n in range(9)),
        "a: &a [*a]",
        "a: " + "[" * 5000,
        "\n".join(f"{key}: {value}" for key, value in chain(40).items()),
    ],
    ids=["aliases", "circle", "depth", "interpolations"],
)
def test_yaml_that_would_expand_is_refused_by_name(text):
    pathlib.Path("h.yaml").write_text(text)
    with pytest.raises(TooLargeError, match=r"h\.yaml.*limit"):
        Open.load_from_checkpoint(checkpoint(), hparams_file="h.yaml")


@pytest.mark.slow
def test_random_files_are_read_or_refused_within_the_caps():
    assert fuzz_loaders.fuzz(range(1500)) is None


@pytest.mark.filterwarnings("ignore:register_new_resolver")
@pytest.mark.parametrize("call", ["${mark:}", "${${name}:}", "${oc.decode:'${mark:}'}", "a\\\\${mark:}"])
@pytest.mark.parametrize("place", ["config", "nested", "text", "yaml"])
def test_no_resolver_runs_unless_the_file_is_trusted(call, place):
    calls = []
    OmegaConf.register_new_resolver("mark", lambda: calls.append(1), replace=True)
    values, options = {"name": "mark", "copy": "${name}", "lr": call}, {}
    if place == "yaml":
        OmegaConf.save(values, "h.yaml")
        path, options = checkpoint(), {"hparams_file": "h.yaml"}
    elif place == "text":
        path = checkpoint(values, hparams_type=DictConfig)
    else:
        path = checkpoint(OmegaConf.create(values) if place == "config" else {"inner": OmegaConf.create(values)})
    with pytest.warns(UserWarning, match="stay text.*weights_only=False"):
        given = Open.load_from_checkpoint(path, **options).given
    given = given.get("inner", given)
    assert (given["lr"], given["copy"], calls) == (call, "mark", [])
    given = Open.load_from_checkpoint(path, weights_only=False, **options).given
    _ = given.get("inner", given)["lr"]
    assert calls


@pytest.mark.parametrize(
    "hparams",
    [
        {"anything": POPEN},
        {"anything": [{"inside": POPEN}]},
        {"anything": {"class_path": f"{__name__}.Marks"}},
        {"anything": {"class_path": "planted.Thing"}},
        {"act": "os.system"},
        {"act": "torch.load"},
        {"tokenizer": "planted.Thing"},
    ],
    ids=str,
)
def test_a_cli_checkpoint_builds_and_imports_nothing_unknown(hparams, monkeypatch):
    pathlib.Path("planted.py").write_text("open('marker', 'w')")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(ValueError, match=r"add_safe_globals.*weights_only=False"):
        Typed.load_from_checkpoint(checkpoint(hparams | CLI))
    assert not os.path.exists("marker")


def test_a_cli_checkpoint_builds_known_and_allowed_classes():
    hparams = {
        "anything": {"class_path": "torch.nn.Linear", "init_args": {"in_features": 1, "out_features": 2}},
        "act": "torch.nn.functional.gelu",
        "tokenizer": {"class_path": f"{__name__}.Letters"},
    }
    layer, act, tokenizer = Typed.load_from_checkpoint(checkpoint(hparams | CLI)).given
    assert (layer.out_features, act, type(tokenizer)) == (2, torch.nn.functional.gelu, Letters)
    path = checkpoint({"anything": {"class_path": f"{__name__}.Marks"}} | CLI)
    assert type(Typed.load_from_checkpoint(path, weights_only=False).given[0]) is Marks
    with torch.serialization.safe_globals([Marks]):
        assert type(Typed.load_from_checkpoint(path).given[0]) is Marks


def test_a_yaml_file_names_only_the_parts_of_a_model():
    hparams_files.save_hparams_to_yaml("h.yaml", {"act": torch.nn.ReLU})
    assert Open.load_from_checkpoint(checkpoint(), hparams_file="h.yaml").given == {"act": torch.nn.ReLU}
    pathlib.Path("h.yaml").write_text("act: !!python/name:os.system")
    with pytest.raises(ValueError, match=r"h\.yaml.*os\.system"):
        Open.load_from_checkpoint(checkpoint(), hparams_file="h.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffkey,value\r\nlr,1.00E-03\r\n,\r\n\r\nbias,FALSE\r\n",
        "Parameter;Value\nlr; 1e-3\nbias;false\n",
        "key\tvalue\t\nlr\t0.001\t\nbias\tFalse\t\n",
        "lr,1e-3\nbias,False",
        "sep=;\nMy settings;;;\n;Value;Key;Remarks\n;0.001;lr;too high?\n;FALSE;bias;\n",
    ],
)
def test_csv_reads_as_people_save_it(text):
    pathlib.Path("h.CSV").write_bytes(text.encode())
    assert Open.load_from_checkpoint(checkpoint(), hparams_file="h.CSV").given == {"lr": 0.001, "bias": False}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"act,relu\nlr,1\n", "header or a value"),
        (b"key;value\nlr;0,5\n", "line 2.*decimal point"),
        (b"key,value\nlr,1\nlr,2\n", "line 3.*second time"),
        (b"key,value\nname,\xe9\n", "UTF-8"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_the_cause(data, cause):
    pathlib.Path("h.csv").write_bytes(data)
    with pytest.raises(ValueError, match=rf"h\.csv.*{cause}"):
        hparams_files.load_hparams_from_tags_csv("h.csv")


def test_no_text_in_a_csv_file_becomes_a_formula():
    hparams = {"=key": "=1+1", "flag": "-v", "number": -1, "digits": "007", "word": "TRUE", "padded": " @a"}
    hparams_files.save_hparams_to_tags_csv("h.csv", hparams)
    assert hparams_files.load_hparams_from_tags_csv("h.csv") == hparams
    logger = CSVLogger("logs")
    logger.log_metrics({"a": pathlib.Path("=1+1"), "b": np.array("@x"), "c": " =1", "d": torch.tensor(-1)}, 0)
    logger.save()
    for path in ("h.csv", f"{logger.log_dir}/metrics.csv"):
        cells = [cell for row in csv.reader(pathlib.Path(path).read_text().splitlines()) for cell in row]
        assert [cell for cell in cells if cell.strip()[0] in "=+-@"] == ["-1"]


@pytest.mark.slow
def test_a_flipped_bit_anywhere_in_a_sharded_checkpoint_is_found(capsys):
    def save():
        fabric = L.Fabric("cpu", L.strategies.FSDPStrategy(state_dict_type="sharded"), 1)
        fabric.launch()
        fabric.save("sharded", {"model": fabric.setup_module(torch.nn.Linear(2, 2)), "step": 3})

    process = fuzz_loaders.multiprocessing.get_context("fork").Process(target=save)
    process.start()
    process.join()
    assert inspect.main(["sharded"]) == 0
    assert {"intact", "model.weight"} <= set(capsys.readouterr().out.split())
    for file in pathlib.Path("sharded").iterdir():
        sound = file.read_bytes()
        for position in range(0, len(sound), 1 if file.name == ".checksums" else 7):
            file.write_bytes(sound[:position] + bytes([sound[position] ^ 1]) + sound[position + 1 :])
            with pytest.raises(serialization.DamagedCheckpointError, match="sharded"):
                shards.verify("sharded")
        file.write_bytes(sound)
    os.remove("sharded/.checksums")  # as the first release left it
    assert inspect.main(["sharded"]) == 0
    assert "intact" not in capsys.readouterr().out


def test_inspect_calls_only_a_checked_file_intact(capsys):
    quantized = torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)
    assert inspect.main([checkpoint(state_dict={"weight": quantized})]) == 0
    assert "intact" in capsys.readouterr().out
    torch.serialization.set_crc32_options(False)
    try:
        checkpoint(state_dict={"weight": torch.ones(3)})
    finally:
        torch.serialization.set_crc32_options(True)
    assert inspect.main(["a.ckpt"]) == 0
    assert "intact" not in capsys.readouterr().out
