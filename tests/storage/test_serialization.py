import argparse
import collections
import datetime
import enum
import errno
import functools
import http.server
import io
import multiprocessing
import os
import pathlib
import pickle
import resource
import signal
import sys
import threading
import types
import zipfile

import numpy as np
import pytest
import torch

from fulmen.storage import files, hparams_files, serialization
from fulmen.utilities.parsing import AttributeDict
from fulmen.utilities.serialization import DamagedCheckpointError, load, save


class Colour(enum.Enum):
    RED = 1
    BLUE = (2, 3)

    @classmethod
    def _missing_(cls, value):
        pathlib.Path("marker").touch()


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Custom:
    def __init__(self):
        self.x = 1


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def in_child(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(60)
    return process.exitcode


def pickle_of(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read("archive/data.pkl")


@pytest.fixture
def foreign_class(monkeypatch):
    """Makes a class that pickles under a path that is importable only until `monkeypatch.undo()`."""

    def make(path, base=object):
        module, _, name = path.rpartition(".")
        for end in range(1, module.count(".") + 2):
            parent = ".".join(module.split(".")[:end])
            monkeypatch.setitem(sys.modules, parent, types.ModuleType(parent))
        cls = type(name, (base,), {"__module__": module})
        setattr(sys.modules[module], name, cls)
        return cls

    with monkeypatch.context() as monkeypatch:
        make.forget = monkeypatch.undo
        yield make


ORDINARY = [
    pathlib.Path("data", "train"),
    pathlib.PureWindowsPath("C:/data"),
    Colour.RED,
    Colour.BLUE,
    Access.READ | Access.WRITE,
    argparse.Namespace(lr=0.1, inner=argparse.Namespace(path=pathlib.Path("a"))),
    AttributeDict(a=1, b=AttributeDict(c=2)),
    np.float32(1.5),
    np.int64(-3),
    np.bool_(True),
    np.str_("é"),
    np.str_(""),
    np.datetime64("2020-01-02"),
    np.dtype("float16"),
    np.float32,
    collections.defaultdict(list, a=[1]),
    collections.deque([1, 2], maxlen=3),
    datetime.timedelta(hours=1),
    datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
    frozenset({1}),
    range(3),
    b"",
    10**700,
    torch.float16,
]


@pytest.mark.parametrize("value", ORDINARY, ids=lambda value: type(value).__name__)
def test_ordinary_values_load_by_default(value):
    save({"value": value, "weight": torch.arange(3.0)}, "a.ckpt")
    loaded = load("a.ckpt")
    assert type(loaded["value"]) is type(value)
    assert loaded["value"] == value
    assert loaded["weight"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=">i4").reshape(2, 3),
        np.asfortranarray(np.eye(3)[:2]),
        np.array(["a", "bc"]),
        np.array([1, "a", None], dtype=object),
        np.zeros((0, 2)),
    ],
    ids=str,
)
def test_arrays_load_by_default(array):
    save([array, array], "a.ckpt")
    first, second = load("a.ckpt")
    assert first is second
    np.testing.assert_array_equal(first, pickle.loads(pickle.dumps(array, 2)), strict=True)


def test_tensors_keep_their_kind_and_ties_beside_other_values():
    weight = torch.nn.Parameter(torch.ones(2))
    tagged = torch.ones(1)
    tagged.note = "kept"
    state = torch.nn.BatchNorm1d(2).state_dict()
    save([pathlib.Path(), weight, weight.data[1:], tagged, torch.eye(2).to_sparse(), state], "a.ckpt")
    _, weight, view, tagged, sparse, loaded = load("a.ckpt")
    assert isinstance(weight, torch.nn.Parameter)
    assert view.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr()
    assert (tagged.note, sparse.is_sparse, loaded._metadata) == ("kept", True, state._metadata)


@pytest.mark.filterwarnings("ignore:register_new_resolver")
def test_omegaconf_loads_without_resolving_anything():
    omegaconf = pytest.importorskip("omegaconf")
    calls = []
    omegaconf.OmegaConf.register_new_resolver("note", lambda: calls.append(1), replace=True)
    config = omegaconf.OmegaConf.create({"a": 1, "b": [1.5, "${a}"], "c": {"d": None}, "e": ["${note:}"]})
    save({"config": config, "forced": Call(list, (config.e,))}, "a.ckpt")
    with pytest.raises(Exception):  # noqa: B017
        load("a.ckpt")
    save({"config": config}, "a.ckpt")
    with pytest.warns(UserWarning, match="stay text"):
        loaded = load("a.ckpt")["config"]
    assert (loaded.b[1], loaded.c.d, loaded.e[0], calls) == (1, None, "${note:}", [])


@pytest.mark.parametrize(
    "value",
    [
        Call(open, ("marker", "w")),
        Call(os.system, ("touch marker",)),
        Call(getattr, (pathlib.Path("marker"), "touch")),
        Call(Colour, (7,)),
        Call(torch._tensor._rebuild_from_type_v2, (Colour, torch.Tensor, (7,), {})),
        Call(collections.defaultdict, (open,)),
        Call(Colour, (1,), {"_value_": 5}),
        Call(np.dtype, ("V8", False, True), (3, "|", None, ("a",), {"a": (np.dtype("O"), 0)}, 8, 1, 0)),
        os.system,
    ],
)
def test_pickled_calls_are_refused_and_not_run(value):
    torch.save({"value": value}, "a.ckpt")
    with pytest.raises(pickle.UnpicklingError):
        load("a.ckpt")
    assert "value" in serialization.load_outline("a.ckpt")
    assert not os.path.exists("marker")
    assert Colour.RED._value_ == 1


def test_a_refusal_names_the_class_and_both_ways_to_allow_it(monkeypatch):
    save({"a": Custom(), "b": pathlib.Path()}, "a.ckpt")
    with pytest.raises(pickle.UnpicklingError, match=r"a\.ckpt.*Custom.*add_safe_globals.*weights_only=False"):
        load("a.ckpt")
    assert load("a.ckpt", weights_only=False)["a"].x == 1
    with torch.serialization.safe_globals([Custom]):
        assert load("a.ckpt")["a"].x == 1
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    assert load("a.ckpt")["a"].x == 1
    with pytest.raises(pickle.UnpicklingError):
        load("a.ckpt", weights_only=True)
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(pickle.UnpicklingError):
        load("a.ckpt", weights_only=False)


def test_loading_imports_nothing_that_the_file_names(foreign_class, monkeypatch):
    torch.save(foreign_class("planted.Thing")(), "a.ckpt")
    foreign_class.forget()
    pathlib.Path("planted.py").write_text("open('marker', 'w')")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(pickle.UnpicklingError, match=r"planted\.Thing"):
        load("a.ckpt")
    assert not os.path.exists("marker")


@pytest.mark.parametrize("weights_only", [None, False])
@pytest.mark.parametrize(
    "module",
    ["lightning.fabric.utilities.data", "lightning_fabric.utilities.data", "pytorch_lightning.utilities.parsing"],
)
def test_attribute_dict_loads_from_every_lightning_path(foreign_class, module, weights_only):
    torch.save(foreign_class(f"{module}.AttributeDict", dict)(a=1), "a.ckpt")
    foreign_class.forget()
    loaded = load("a.ckpt", weights_only=weights_only)
    assert type(loaded) is AttributeDict
    assert loaded.a == 1


@pytest.mark.parametrize("zipped", [True, False])
def test_callback_state_keyed_by_class_is_keyed_by_name(foreign_class, zipped):
    keys = foreign_class("pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"), foreign_class("main.Images")
    old = {"callbacks": {keys[0]: {"best": torch.tensor(2)}, keys[1]: {}}}
    torch.save(old, "a.ckpt", _use_new_zipfile_serialization=zipped)
    foreign_class.forget()
    assert load("a.ckpt") == {"callbacks": {"ModelCheckpoint": {"best": 2}, "Images": {}}}


def test_our_classes_are_written_under_lightnings_paths():
    save({"text": "cfulmen.x\ny\n", "hparams": AttributeDict(a=torch.ones(1))}, "a.ckpt")
    assert pickle_of("a.ckpt").count(b"fulmen") == 1
    assert b"fabric.utilities.data\nAttributeDict\n" in pickle_of("a.ckpt")
    assert load("a.ckpt") == {"text": "cfulmen.x\ny\n", "hparams": {"a": 1}}


def test_a_newer_format_is_refused():
    save({"fulmen": {"format": serialization.FORMAT_VERSION + 1}}, "a.ckpt")
    with pytest.raises(RuntimeError, match=rf"a\.ckpt.*format version {serialization.FORMAT_VERSION + 1}.*Upgrade"):
        load("a.ckpt")


def test_no_flipped_bit_changes_what_is_loaded():
    save({"weight": torch.arange(8.0), "step": 7}, "a.ckpt")
    intact = pathlib.Path("a.ckpt").read_bytes()
    for position in range(len(intact)):
        for bit in (1, 16):
            data = bytearray(intact)
            data[position] ^= bit
            try:
                loaded = load(io.BytesIO(data))
            except DamagedCheckpointError:
                continue
            assert (loaded["weight"].tolist(), loaded["step"]) == (list(range(8)), 7), position


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_named(share, zipped):
    torch.save({"weight": torch.ones(1000)}, "a.ckpt", _use_new_zipfile_serialization=zipped)
    os.truncate("a.ckpt", int(os.path.getsize("a.ckpt") * share))
    with pytest.raises(DamagedCheckpointError, match=r"a\.ckpt"):
        load("a.ckpt")


def test_a_file_saved_without_checksums_loads():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(3), "a.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert load("a.ckpt").sum() == 3


@pytest.mark.slow
def test_a_failed_write_gives_the_reason_and_keeps_the_old_file():
    save("old", "out/a.ckpt")

    def write():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        with pytest.raises(OSError, match=rf"{os.strerror(errno.EFBIG)}.*out/a\.ckpt"):
            save(torch.ones(100_000), "out/a.ckpt")

    assert in_child(write) == 0
    assert (os.listdir("out"), load("out/a.ckpt")) == (["a.ckpt"], "old")


@pytest.mark.slow
def test_a_dead_writers_file_is_cleared_and_a_live_ones_is_not():
    save("old", "out/a.ckpt")

    def die():
        with files.atomic_write("out/a.ckpt") as file:
            file.write(b"half")
            os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(die) == -signal.SIGKILL
    assert (len(os.listdir("out")), load("out/a.ckpt")) == (2, "old")
    with files.atomic_write("out/slow"):
        assert in_child(lambda: save("new", "out/b.ckpt")) == 0
    assert files.listdir("out") == ["a.ckpt", "b.ckpt", "slow"]


@pytest.mark.slow
def test_saving_needs_no_second_copy_in_memory():
    def write():
        weight = torch.ones(2**25)
        save(torch.ones(1), "warm.ckpt")
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # forget the parent's peak
        before = peak()
        save(weight, "a.ckpt")
        assert peak() - before < 0.1 * weight.nbytes

    def peak():
        return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    if sys.platform != "linux":
        pytest.skip("reads /proc")
    assert in_child(write) == 0


def test_saving_over_a_link_leaves_its_target():
    save("best", "best.ckpt")
    os.symlink("best.ckpt", "last.ckpt")
    save("last", "last.ckpt")
    assert (load("best.ckpt"), load("last.ckpt")) == ("best", "last")


@pytest.mark.parametrize("root", ["{tmp}/ü b", "file://{tmp}/a", "memory://{tmp}", "memory://{tmp}/[1]"])
def test_files_behave_alike_on_every_filesystem(root, tmp_path):
    root = root.format(tmp=tmp_path)
    path = f"{root}/run/epoch=0-loss=[1].ckpt"
    assert (files.exists(path), files.listdir(root)) == (False, [])
    save(torch.ones(2), path)
    save(torch.ones(2), f"{root}/run/epoch=0-loss=1.ckpt")
    with pytest.raises((pickle.PicklingError, AttributeError)):
        save(lambda: None, path)
    assert load(path).tolist() == [1, 1]
    assert files.modified(path) == pytest.approx(datetime.datetime.now().timestamp(), abs=600)
    files.remove(path)
    files.remove(path)
    assert files.listdir(f"{root}/run") == ["epoch=0-loss=1.ckpt"]
    files.remove(f"{root}/run")
    assert not files.exists(f"{root}/run")


def test_urls_with_one_file_name_are_not_confused(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    save(1, "one/last.ckpt")
    save(2, "two/last.ckpt")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            loaded = [load(f"http://127.0.0.1:{server.server_port}/{run}/last.ckpt") for run in ("one", "two")]
        finally:
            server.shutdown()
    assert loaded == [1, 2]


def test_hparams_survive_yaml():
    shared = [1]
    hparams = {
        "pair": (1, 2),
        "path": pathlib.Path("a/b"),
        "space": argparse.Namespace(x=[1]),
        "text": "1e-3",
        "one": [shared, shared],
        "two": [shared, shared],
        "activation": torch.nn.ReLU,
    }
    converted = {"colour": Colour.RED, "nested": AttributeDict(a=np.float32(2)), "lock": threading.Lock()}
    hparams_files.save_hparams_to_yaml("h.yaml", hparams | converted)
    expected = hparams | {"colour": "RED", "nested": {"a": 2.0}, "lock": "lock"}
    assert hparams_files.load_hparams_from_yaml("h.yaml", use_omegaconf=False) == expected


def test_yaml_holds_numpy_values_in_a_form_that_loads():
    hparams = {"dtype": np.dtype("float32"), "weights": np.array([[1.0, 0.5]]), "vectors": np.zeros((200, 200))}
    with pytest.warns(UserWarning, match="hyperparameter") as caught:
        hparams_files.save_hparams_to_yaml("h.yaml", hparams)
    assert ["'vectors'" in str(it.message) for it in caught] == [True]
    expected = {"dtype": "float32", "weights": [[1.0, 0.5]], "vectors": "ndarray"}
    assert hparams_files.load_hparams_from_yaml("h.yaml", use_omegaconf=False) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_reads_as_people_save_it(encoding):
    pathlib.Path("h.yaml").write_bytes("lr: 1e-3\r\nname: é\r\n".encode(encoding))
    assert hparams_files.load_hparams_from_yaml("h.yaml") == {"lr": 0.001, "name": "é"}


def test_yaml_runs_no_code():
    pathlib.Path("h.yaml").write_text("a: !!python/object/apply:os.system ['touch marker']")
    with pytest.raises(Exception, match=r"h\.yaml"):
        hparams_files.load_hparams_from_yaml("h.yaml")
    assert not os.path.exists("marker")


def test_hparams_survive_csv():
    hparams = {"a": 1, "b": "x, é", "c": 1.5, "d": True, "e": [1, 2]}
    hparams_files.save_hparams_to_tags_csv("h.csv", argparse.Namespace(**hparams))
    assert hparams_files.load_hparams_from_tags_csv("h.csv") == hparams
