import os
import pathlib
import pickle
import sys
import warnings

import pytest
import torch
import yaml

import fulmen as L
from fulmen.callbacks import EarlyStopping, LambdaCallback
from fulmen.cli import LightningCLI, OptimizerCallable, SaveConfigCallback, instantiate_class
from fulmen.demos import BoringDataModule, BoringModel
from fulmen.storage import limits
from fulmen.utilities.exceptions import MisconfigurationException

QUICK = {"max_steps": 2, "limit_val_batches": 1, "enable_progress_bar": False, "enable_model_summary": False}


class Model(BoringModel):
    """A model with arguments.

    Args:
        lr: How far each step goes.
    """

    def __init__(self, lr: float = 0.1, name: str = "", width: int = 1, activation: torch.nn.Module | None = None):
        super().__init__()
        self.save_hyperparameters()
        self.activation = activation


class Tuned(BoringModel):
    def __init__(self, make_optimizer: OptimizerCallable = torch.optim.Adam, settings: dict | None = None):
        super().__init__()
        self.make_optimizer, self.settings = make_optimizer, settings


class Outer(BoringModel):
    def __init__(self, size: int = 4):
        super().__init__()
        self.save_hyperparameters()
        self.inner = Model(width=size + 1)


class Data(BoringDataModule):
    def __init__(self, batch_size: int = 2):
        super().__init__()
        self.save_hyperparameters()
        self.classes = 7


@pytest.fixture(autouse=True)
def bare_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])


def cli(*words, model=Model, cls=LightningCLI, **options):
    options = {"trainer_defaults": QUICK, "run": bool(words) and not words[0].startswith("-"), **options}
    return cls(model, Data, args=list(words), **options)


def refusal(capsys, *words, **options):
    with pytest.raises(SystemExit) as stopped:
        cli(*words, **options)
    assert stopped.value.code == 2
    return capsys.readouterr().err.partition("error:")[2]


def test_a_run_saves_a_config_that_repeats_it(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--model.lr=0.5", "--trainer.callbacks+=LearningRateMonitor"])
    first = LightningCLI(Model, Data, trainer_defaults=QUICK)
    saved = os.path.join(first.trainer.log_dir, "config.yaml")
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", saved])
    second = LightningCLI(Model, Data)
    assert (second.model.hparams.lr, second.trainer.global_step, second.config.fit.seed_everything) == (0.5, 2, 0)
    assert isinstance(second.trainer.callbacks[0], L.callbacks.LearningRateMonitor)
    assert torch.equal(first.model.layer.weight, second.model.layer.weight)


def test_later_sources_win(monkeypatch):
    pathlib.Path("a.yaml").write_text("model: {lr: 1, width: 2, name: a}")
    pathlib.Path("b.json").write_text('{"model": {"width": 3}}')
    monkeypatch.setenv("PL_DATA__BATCH_SIZE", "9")
    made = cli("-c", "a.yaml", "-c", "b.json", "--model.name=c", parser_kwargs={"default_env": True})
    assert [made.model.hparams[name] for name in ("lr", "width", "name")] == [1, 3, "c"]
    assert made.datamodule.hparams.batch_size == 9


def test_print_config_and_help(capsys):
    with pytest.raises(SystemExit):
        cli("fit", "--model.width=5", "--print_config")
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (printed["model"]["width"], printed["trainer"]["max_steps"], printed["ckpt_path"]) == (5, 2, None)
    with pytest.raises(SystemExit):
        cli("fit", "--help")
    assert "How far each step goes" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_trainer_flags_take_their_kinds_of_value():
    trainer = cli(
        "--trainer.logger=CSVLogger",
        "--trainer.logger.save_dir=logs",
        "--trainer.limit_train_batches=0.5",
        "--trainer.limit_test_batches=1",
        "--trainer.precision=64",
        "--trainer.max_time=00:01:00:00",
        "--trainer.profiler=SimpleProfiler",
        "--trainer.plugins=[{class_path: AsyncCheckpointIO}]",
        "--trainer.strategy=DDPStrategy",
        "--trainer.strategy.find_unused_parameters=true",
        "--trainer.callbacks+=Timer",
    ).trainer
    assert (trainer.limit_train_batches, type(trainer.limit_test_batches), trainer.precision) == (0.5, int, "64-true")
    built = (trainer.logger, trainer.profiler, trainer.strategy, trainer.strategy.checkpoint_io)
    assert [type(it).__name__ for it in built] == ["CSVLogger", "SimpleProfiler", "DDPStrategy", "AsyncCheckpointIO"]


@pytest.mark.parametrize("subclass_mode", [False, True])
def test_a_checkpoint_rebuilds_arguments_that_are_objects(subclass_mode):
    choice = [f"--model={__name__}.Model"] * subclass_mode
    words = [
        *choice,
        "--model.activation=torch.nn.LeakyReLU",
        "--model.activation.negative_slope=0.3",
        "--model.width=5",
    ]
    path = cli("fit", *words, subclass_mode_model=subclass_mode).trainer.checkpoint_callback.best_model_path
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about a module among the hyperparameters
        reloaded = (L.LightningModule if subclass_mode else Model).load_from_checkpoint(path)
    assert (type(reloaded), reloaded.activation.negative_slope) == (Model, 0.3)
    assert Data.load_from_checkpoint(path).hparams.batch_size == 2
    assert cli("validate", *choice, "--ckpt_path", path, subclass_mode_model=subclass_mode).model.hparams.width == 5


def test_a_checkpoint_given_as_ckpt_path_names_only_known_classes():
    hparams = {"activation": {"class_path": "torch.utils.collect_env.subprocess.Popen", "init_args": {"args": ["ls"]}}}
    torch.save({"hyper_parameters": hparams, "state_dict": {}}, "a.ckpt")
    with pytest.raises(ValueError, match=r"subprocess\.Popen.*add_safe_globals"):
        cli("validate", "--ckpt_path=a.ckpt")


def test_a_module_built_inside_another_keeps_its_own_hyperparameters():
    model = cli(model=Outer).model
    assert (model.hparams.size, model.inner.hparams.width) == (4, 5)
    assert "size" not in model.inner.hparams


def test_links_added_callbacks_and_hooks():
    calls = []

    class Linked(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("data.batch_size", "model.lr", compute_fn=lambda size: size / 100)
            parser.link_arguments("data.classes", "model.width", apply_on="instantiate")
            parser.add_lightning_class_args(EarlyStopping, "stopping")
            parser.set_defaults({"stopping.monitor": "loss", "stopping.strict": False})

        def before_fit(self):
            calls.append(self.trainer.global_step)

        after_fit = before_fit

    made = cli("fit", "--stopping.patience=9", cls=Linked, trainer_defaults={**QUICK, "callbacks": LambdaCallback()})
    assert (made.model.hparams.lr, made.model.hparams.width, calls) == (0.02, 7, [0, 2])
    assert made.trainer.early_stopping_callback.patience == 9
    assert [type(it) for it in made.trainer.callbacks[:3]] == [EarlyStopping, LambdaCallback, SaveConfigCallback]


def test_optimizer_and_scheduler_from_the_command_line():
    words = ["--optimizer=AdamW", "--optimizer.lr=1e-3", "--lr_scheduler=ReduceLROnPlateau", "--lr_scheduler.monitor=x"]
    with pytest.warns(UserWarning, match="replaces Model.configure_optimizers"):
        made = cli("fit", *words, "--trainer.limit_val_batches=0", "--trainer.check_val_every_n_epoch=1")
    assert (type(made.trainer.optimizers[0]), made.trainer.optimizers[0].defaults["lr"]) == (torch.optim.AdamW, 0.001)
    assert made.trainer.lr_scheduler_configs[0].monitor == "x"
    # Spawned ranks get the model and the callbacks by pickle.
    model, _ = pickle.loads(pickle.dumps((made.model, made.trainer.callbacks)))
    assert model.configure_optimizers()["optimizer"].param_groups[0]["params"][0] is model.layer.weight
    with pytest.warns(UserWarning, match="lr_scheduler has no effect"):
        cli(*words[2:])


def test_optimizers_as_arguments_of_the_model():
    class Linked(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_optimizer_args(torch.optim.SGD, link_to="model.settings")

    model = cli("--optimizer.lr=3", "--model.make_optimizer=RMSprop", model=Tuned, cls=Linked).model
    assert instantiate_class(model.parameters(), model.settings).defaults["lr"] == 3
    assert type(model.make_optimizer(model.parameters())) is torch.optim.RMSprop


def test_two_automatic_optimizers_are_refused():
    class Two(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_optimizer_args(torch.optim.SGD, "first")
            parser.add_optimizer_args(torch.optim.SGD, "second")

    with pytest.raises(MisconfigurationException, match=r"first.*second.*link_to"):
        cli(cls=Two)


def test_functions_dicts_and_no_data_module():
    def build(size: int = 1) -> Model:
        return Model(width=2 * size)

    made = LightningCLI(build, args={"model": {"size": 4}, "seed_everything": False}, run=False)
    assert (made.model.hparams.width, made.datamodule, "PL_GLOBAL_SEED" in os.environ) == (8, None, False)
    assert made.instantiate_trainer(max_epochs=3).max_epochs == 3


def test_another_runs_config_is_kept_but_a_run_may_resume():
    cli("fit", "--trainer.logger=false", "--ckpt_path=last")
    before = pathlib.Path("config.yaml").read_text()
    assert cli("fit", "--trainer.logger=false", "--ckpt_path=last").trainer.global_step == 2
    with pytest.raises(RuntimeError, match=r"config\.yaml.*overwrite"):
        cli("fit", "--trainer.logger=false", "--ckpt_path=last", "--model.lr=2")
    assert pathlib.Path("config.yaml").read_text() == before
    cli("fit", "--trainer.logger=false", "--model.lr=2", save_config_kwargs={"overwrite": True})
    assert yaml.safe_load(pathlib.Path("config.yaml").read_text())["model"]["lr"] == 2


def test_multifile_keeps_the_files_apart():
    pathlib.Path("model.yaml").write_text("width: 3")
    made = cli("fit", "--model=model.yaml", save_config_kwargs={"multifile": True})
    assert yaml.safe_load(pathlib.Path(made.trainer.log_dir, "model.yaml").read_text())["width"] == 3


def test_a_config_written_for_lightning_needs_no_alias():
    pathlib.Path("a.yaml").write_text("trainer:\n  callbacks:\n  - class_path: lightning.pytorch.callbacks.Timer\n")
    assert type(cli("-c", "a.yaml").trainer.callbacks[0]) is L.callbacks.Timer


CLEAN = "lr: 1e-3\nname: café\n"
AS_SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "document": lambda text: f"# note\n---\n{text}...".encode(),
}


@pytest.mark.parametrize("route", ["--config", "--model", "default"])
@pytest.mark.parametrize("form", AS_SAVED)
def test_a_config_reads_however_it_was_saved(form, route):
    text = CLEAN if route == "--model" else "model:\n" + "".join(f"  {line}\n" for line in CLEAN.splitlines())
    pathlib.Path("a.yaml").write_bytes(AS_SAVED[form](text))
    made = cli(parser_kwargs={"default_config_files": ["a.yaml"]}) if route == "default" else cli(route, "a.yaml")
    assert (made.model.hparams.lr, made.model.hparams.name) == (0.001, "café")


BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
BAD = {
    "line 2, is not UTF-8": "model:\n  name: café\n".encode("cp1252"),
    "line 2": b"model:\n\tlr: 1\n",
    "model.rate": b"model:\n  rate: 1\n",
    "0,5": b"model:\n  lr: 0,5\n",
    "1 MiB": b"#" * (limits.TEXT_BYTES + 1),
    "50 levels": b"model: " + b"[" * 500,
    "100,000 values": BOMB.encode(),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_config_is_refused_with_its_name_and_the_cause(cause, capsys):
    pathlib.Path("bad.yaml").write_bytes(BAD[cause])
    message = refusal(capsys, "fit", "--config=bad.yaml")
    assert "bad.yaml" in message
    assert cause in message


def test_arguments_of_lightning_1_9_and_misspelt_ones():
    made = cli("fit", save_config_filename="run.yaml", description="Mine")
    assert os.path.exists(os.path.join(made.trainer.log_dir, "run.yaml"))
    assert made.parser.description == "Mine"
    with pytest.raises(TypeError, match="Did you mean 'trainer_defaults'"):
        cli(trainer_default={})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1, is empty"),
        ("```yaml\nmodel: {}\n```\n", "line 1, has a Markdown code fence"),
        ("model:\n\tlr: 1\n", "line 2, is indented with a tab"),
        ("model:\n  lr:\xa01\n  width: 2\n", "line 2, has a no-break space"),
    ],
)
def test_slips_from_copying_and_typing_are_named(text, cause, capsys):
    pathlib.Path("typed.yaml").write_text(text, encoding="utf-8")
    assert f"typed.yaml, {cause}" in refusal(capsys, "--config=typed.yaml")


def test_the_configs_optimizer_gets_a_layer_that_setup_builds():
    class Late(BoringModel):
        def setup(self, stage):
            self.head = torch.nn.Linear(2, 1)

    arguments = ["fit", "--trainer.fast_dev_run=1", "--trainer.accelerator=cpu", "--optimizer=SGD"]
    cli = LightningCLI(Late, args=arguments)
    assert any(it is cli.model.head.weight for it in cli.trainer.optimizers[0].param_groups[0]["params"])


class WithSettings(BoringModel):
    def __init__(self, settings: dict[str, float] | None = None):
        super().__init__()
        self.save_hyperparameters()


def test_a_typed_entry_of_a_dict_joins_those_in_the_checkpoint():
    def run(*words):
        return LightningCLI(
            WithSettings, trainer_defaults=QUICK | {"logger": False}, save_config_callback=None, args=words
        )

    path = run("fit", "--model.settings.lr=1", "--model.settings.eps=2").trainer.checkpoint_callback.best_model_path
    model = run("validate", "--ckpt_path", path, "--model.settings.lr=3", "--model.settings.new=4").model
    assert model.hparams.settings == {"lr": 3, "eps": 2, "new": 4}
