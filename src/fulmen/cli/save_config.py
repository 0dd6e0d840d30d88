"""Keeps each run's full config beside its logs."""

import inspect
import itertools
import os
from typing import Any

from fulmen.cli.parser import LightningArgumentParser, keeping_nulls
from fulmen.core.callback import Callback
from fulmen.core.module import LightningModule
from fulmen.storage import files
from fulmen.storage.secrets import mask_settings, mask_text
from fulmen.trainer.runs import jobs
from fulmen.trainer.trainer import Trainer

# In the Trainer's signature, the flags that Lightning lacks come last, beginning with `compile`.
_OWN_PARAMETERS = itertools.dropwhile(lambda it: it.name != "compile", inspect.signature(Trainer).parameters.values())
_OUR_OWN_FLAGS = {"restore": None, "gather": False} | {f"trainer.{it.name}": it.default for it in _OWN_PARAMETERS}


class SaveConfigCallback(Callback):
    """Writes the parsed config to `trainer.log_dir` when a run starts, and then calls `save_config`.

    Args:
        parser: The parser that made the config.
        config: The parsed config.
        config_filename: The file's name.
        overwrite: Replace a file that is there. Otherwise that is an error, unless the same run is resuming.
        multifile: Keep sections that came from separate files in separate files.
        save_to_log_dir: False leaves all saving to a subclass's `save_config`.
    """

    def __init__(
        self,
        parser: LightningArgumentParser,
        config: Any,
        config_filename: str = "config.yaml",
        overwrite: bool = False,
        multifile: bool = False,
        save_to_log_dir: bool = True,
    ) -> None:
        if not save_to_log_dir and type(self).save_config is SaveConfigCallback.save_config:
            raise ValueError(
                "With `save_to_log_dir=False` nothing would be saved. Override `save_config` in a subclass, or pass"
                " `save_config_callback=None` to the CLI."
            )
        self.parser, self.config = parser, config
        self.config_filename, self.save_to_log_dir = config_filename, save_to_log_dir
        self.overwrite, self.multifile = overwrite, multifile
        self.already_saved = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.already_saved:
            return
        if self.save_to_log_dir:
            path = os.path.join(trainer.log_dir or ".", self.config_filename)
            if trainer.strategy.broadcast(trainer.is_global_zero and self._belongs_to_another_run(path)):
                raise RuntimeError(
                    f"{path} holds the config of an earlier run. Log somewhere else, remove it, or pass"
                    " `save_config_kwargs={'overwrite': True}` or `save_config_callback=None` to the CLI."
                )
            if trainer.is_global_zero:
                self._write(path)
        if trainer.is_global_zero:
            self.save_config(trainer, pl_module, stage)
        self.already_saved = True

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Override this to store `self.config` elsewhere too. It runs on rank 0 alone, so it must use no collective."""

    def _text(self) -> bytes:
        config = self.config.clone()
        for key, default in _OUR_OWN_FLAGS.items():  # without them, Lightning can read the file too
            if key in config and config[key] == default:
                del config[key]
        return mask_text(self.parser.dump(config, **keeping_nulls())).encode()  # type: ignore[arg-type]

    def _belongs_to_another_run(self, path: str) -> bool:
        if self.overwrite or not files.exists(path):
            return False
        with files.open_file(path) as file:
            is_resuming = self.config.get("ckpt_path") or any(jobs.restarts())
            return not (is_resuming and (self.multifile or _settings(file.read()) == _settings(self._text())))

    def _write(self, path: str) -> None:
        if self.multifile:
            files.makedirs(os.path.dirname(path))
            self.parser.save(mask_settings(self.config), path, overwrite=True, multifile=True, **keeping_nulls())  # type: ignore[arg-type]
        else:
            with files.atomic_write(path) as file:
                file.write(self._text())


def _settings(config: bytes) -> list[str]:
    """A config's lines, without those that change when the same run is resumed."""
    return [line for line in mask_text(config.decode()).splitlines() if not line.startswith(("#", "ckpt_path:"))]
