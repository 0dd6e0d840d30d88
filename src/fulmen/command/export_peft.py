"""For `fulmen export`: a checkpoint's peft adapters as a folder that peft loads, or merged into their base."""

import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fulmen.runtime import adapters, frozen
from fulmen.storage import files

# Writes a safetensors file, given its path and, for each of the checkpoint's names, the name that it gets there.
Writer = Callable[[str, Mapping[str, str]], None]
CONFIG = "adapter_config.json"
_WRAPPER = "base_model.model."
_ADAPTER_WEIGHT = re.compile(r"\.(?:lora_[AB]|lora_embedding_[AB]|ia3_l)\.(?!weight$)([^.]+)")


class SeveralModelsError(ValueError):
    """It is not plain which peft model is meant."""


def holds_adapters(names: Mapping[str, Tensor]) -> bool:
    return any(map(_ADAPTER_WEIGHT.search, names))


@dataclasses.dataclass
class Adapted:
    """One peft model of a checkpoint. `runtime/adapters.py` writes the entry."""

    prefix: str
    entry: dict[str, Any]
    weights: Mapping[str, Tensor]  # those below the prefix, by their whole names
    left_out: Mapping[str, Any]  # the fingerprints of frozen weights

    @classmethod
    def find(cls, checkpoint: Mapping[str, Any], weights: Mapping[str, Tensor], config: str | None) -> "Adapted | None":
        """`weights` are those that `--prefix` has chosen."""
        entries = json.loads((checkpoint.get("fulmen") or {}).get(adapters.KEY) or "{}")
        entries = entries if config is None else _entries_from(config, weights)
        found = {prefix: {key: it for key, it in weights.items() if key.startswith(prefix)} for prefix in entries}
        if len(prefixes := [prefix for prefix in found if found[prefix]]) > 1:
            raise SeveralModelsError(f"the checkpoint holds several peft models. Give --prefix one of {prefixes}.")
        left_out = checkpoint.get(frozen.KEY) or {}
        return cls(prefixes[0], entries[prefixes[0]], found[prefixes[0]], left_out) if prefixes else None

    @property
    def active(self) -> str:
        return self.entry["active"][0]

    @property
    def base_name(self) -> str:
        return self.entry["configs"][self.active].get("base_model_name_or_path") or ""

    def _as_wrapped(self, key: str) -> str:
        return ("" if self.entry["is_wrapped"] else _WRAPPER) + key.removeprefix(self.prefix)

    def _owner(self, key: str) -> str | None:
        return next((it for it in self.entry["configs"] if f".{it}." in f".{key.removeprefix(self.prefix)}."), None)

    def _adapter_names(self, adapter: str) -> dict[str, str]:
        """peft stores an adapter's weights without its name. Weights of the base that were trained go along."""
        names = {key: self._as_wrapped(key) for key in map(self.prefix.__add__, self.entry["trained"])}
        for key in (key for key in self.weights if self._owner(key) == adapter):
            before, _, after = f"{self._as_wrapped(key)}.".rpartition(f".{adapter}.")
            name = f"{before.removesuffix('.modules_to_save')}.{after}".removesuffix(".")
            if before == "prompt_encoder" and after != "embedding.weight.":
                raise ValueError("peft works out this adapter's prompts by running its encoder. Use `save_pretrained`.")
            name = "prompt_embeddings" if before == "prompt_encoder" else name
            names[key] = name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
        return {key: name for key, name in names.items() if key in self.weights}

    def _base_names(self) -> dict[str, str] | None:
        """None unless the checkpoint holds all of a `transformers` model, and that is not quantised."""
        keys = [key for key in self.weights if self._owner(key) is None]
        is_whole = len(keys) >= self.entry["base_size"] and not any(it.startswith(self.prefix) for it in self.left_out)
        if not is_whole or not self.entry["config"] or self.entry["config"].get("quantization_config"):
            return None
        start = r"^base_model\.(model\.)?" if self.entry["is_wrapped"] else "^$"
        inner = r"\.(base_layer|original_module|token_adapter)(?=\.)"
        return {key: re.sub(f"{start}|{inner}", "", key.removeprefix(self.prefix)) for key in keys}

    def _write_base(self, folder: str, write: Writer) -> bool:
        if (names := self._base_names()) is None:
            return False
        write(files.join(folder, "model.safetensors"), names)
        config = self.entry["config"] | {"architectures": [self.entry["class"]]}
        dtype = next((str(self.weights[key].dtype) for key in names if self.weights[key].is_floating_point()), "")
        _write_json(files.join(folder, "config.json"), config | {"dtype": dtype.removeprefix("torch.") or None})
        return True

    def _write_adapters(self, folder: str, write: Writer, base: str, is_own_base: bool) -> None:
        for adapter, config in self.entry["configs"].items():
            place = folder if adapter == self.active else files.join(folder, os.path.basename(adapter).strip("."))
            if not (names := self._adapter_names(adapter)):
                if adapter == self.active:
                    raise ValueError(f"the checkpoint holds no weights of the adapter {adapter!r}.")
                continue
            write(files.join(place, "adapter_model.safetensors"), names)
            changes: dict[str, object] = {"inference_mode": True, "base_model_name_or_path": base or None}
            if is_own_base and "init_lora_weights" in config:  # PiSSA and its kin would change the base once more
                changes["init_lora_weights"] = True
            _write_json(files.join(place, CONFIG), config | changes)

    def export(self, folder: str, write: Writer, base: str | None) -> str:
        """Write the adapters, and a base that exists nowhere else. Returns how to load them."""
        base, own = base or self.base_name, files.join(folder, "base")
        is_own = not base and self._write_base(own, write)
        base = (os.path.abspath(own) if files.is_local(own) else own) if is_own else base
        self._write_adapters(folder, write, base, is_own)
        if base and self.entry["config"]:
            built = f"transformers.{self.entry['class']}.from_pretrained({base!r})"
        else:
            built = f"the {self.entry['class'] or 'model'} that was trained on, with its weights from before the fit"
        lacks = f"and its base to {own}" if is_own else "without its base"
        call = f"model = peft.PeftModel.from_pretrained(base, {folder!r})"
        return f"Wrote the adapter to {folder}, {lacks}. To load it:\n  base = {built}\n  {call}"

    def merge(self, folder: str, write: Writer, base: str | None) -> str:
        """Unlike the other exports, this holds the whole model in memory."""
        try:
            import peft
            import transformers
        except ModuleNotFoundError as error:
            raise ValueError(f"--merge needs {error.name}: install fulmen's 'peft' extra.") from None
        if not files.is_local(folder) or files.exists(files.join(folder, CONFIG)):
            raise ValueError(f"--merge needs a local folder that holds no {CONFIG}, and {folder!r} is not one.")
        if len(self.entry["active"]) > 1 or "num_virtual_tokens" in self.entry["configs"][self.active]:
            raise ValueError("only one adapter that changes weights can be merged. Leave out --merge.")
        files.makedirs(parent := os.path.dirname(os.path.abspath(folder)))
        with tempfile.TemporaryDirectory(dir=parent, prefix=".fulmen-") as scratch:
            is_own = base is None and self._write_base(os.path.join(scratch, "base"), write)
            if not (base := os.path.join(scratch, "base") if is_own else base or self.base_name):
                raise ValueError("the checkpoint holds no `transformers` base, and names none. Give one as --base.")
            self._write_adapters(scratch, write, base, is_own)
            name = self.entry["class"] or transformers.AutoConfig.from_pretrained(base).architectures[0]
            kind: Any = getattr(transformers, name, None)
            if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
                raise ValueError(f"`transformers` has no model {name!r} to merge into. Leave out --merge.")
            model = peft.PeftModel.from_pretrained(kind.from_pretrained(base, dtype="auto"), scratch, self.active)
            self._check_base(model, base)
            model.merge_and_unload().save_pretrained(folder)
        for file in files.listdir(folder):
            if file.endswith(".safetensors"):  # that library leaves them readable by their owner alone
                files.copy_permissions(os.path.join(folder, "config.json"), os.path.join(folder, file))
        return f"Wrote the merged model to {folder}. To load it:\n  transformers.{name}.from_pretrained({folder!r})"

    def _check_base(self, model: Any, base: str) -> None:
        """A layer that `modules_to_save` has replaced plays no part, and is often drawn anew at each load."""
        keys = [it for it in self.left_out if it.startswith(self.prefix) and self._owner(it) is None]
        expected = {self._as_wrapped(key): self.left_out[key] for key in keys if ".original_module." not in key}
        try:
            frozen.fill_in({frozen.KEY: expected}, model, "The checkpoint", strict=True)
        except RuntimeError:
            raise ValueError(f"the adapter was not trained on {base!r}. Give its base as --base.") from None


def _entries_from(path: str, weights: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """For a checkpoint that does not describe its adapter, such as Lightning's or Fabric's."""
    with files.open_file(files.join(path, CONFIG) if files.is_dir(path) else path) as file:
        config = json.load(file)
    names = {
        key.partition(_WRAPPER)[0]: match[1]
        for key in weights
        if _WRAPPER in key and (match := _ADAPTER_WEIGHT.search(key))
    }
    if not isinstance(config, dict) or "peft_type" not in config or not names:
        raise ValueError(f"--adapter-config needs peft's {CONFIG}, and a checkpoint with LoRA or IA3 weights.")
    unknown = {"is_wrapped": True, "class": "", "config": None, "base_size": 0}
    ending = {"all": ".bias", "lora_only": ".base_layer.bias"}.get(config.get("bias", ""), "\0")
    return {
        prefix: unknown
        | {"configs": {name: config}, "active": [name]}
        | {"trained": [key.removeprefix(prefix) for key in weights if key.endswith(ending) and f".{name}." not in key]}
        for prefix, name in names.items()
    }


def _write_json(path: str, data: Mapping[str, Any]) -> None:
    with files.atomic_write(path) as file:
        file.write(json.dumps(data, indent=2).encode())
