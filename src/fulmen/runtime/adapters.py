"""What a checkpoint says of the peft models in a module, so that their adapters can be exported without its code."""

import json
import sys

from torch.nn import Module

from fulmen.runtime.state import plain_key
from fulmen.storage.secrets import mask_tokens

KEY = "peft"


def describe(module: Module) -> str:
    """JSON, with an entry for each prefix of the weights' names at which a peft model begins. "" if there is none."""
    if (peft := sys.modules.get("peft")) is None:
        return ""
    found: dict[str, object] = {}
    for name, part in module.named_modules():
        prefix = plain_key(f"{name}.weight" if name else "weight").removesuffix("weight")
        is_wrapped = isinstance(part, peft.PeftModel)
        # `transformers` and `inject_adapter_in_model` put adapters into a model without wrapping it.
        if not (is_wrapped or "peft_config" in vars(part)) or prefix.startswith(tuple(found)):
            continue
        model = part.get_base_model() if is_wrapped else part  # type: ignore[operator]
        configs, settings = dict(part.peft_config), vars(model).get("config")  # type: ignore[arg-type]
        is_pretrained = type(settings).__module__.startswith("transformers")
        parameters = {plain_key(key): it.requires_grad for key, it in part.named_parameters()}
        found[prefix] = {
            "is_wrapped": is_wrapped,
            "configs": {adapter: config.to_dict() for adapter, config in configs.items()},
            "active": list(part.active_adapters) if is_wrapped else list(configs)[-1:],  # type: ignore[arg-type]
            "class": next(it.__name__ for it in type(model).__mro__ if not it.__name__.startswith("FSDP")),
            "config": json.loads(settings.to_json_string()) if settings is not None and is_pretrained else None,
            "trained": [key for key, is_trained in parameters.items() if is_trained and not _is_of(key, configs)],
            "base_size": sum(not _is_of(key, configs) for key in parameters),
        }
    return mask_tokens(json.dumps(found, default=_plain, skipkeys=True)) if found else ""


def _is_of(key: str, adapters: dict[str, object]) -> bool:
    return any(f".{name}." in f".{key}." for name in adapters)


def _plain(value: object) -> object:
    return sorted(value, key=str) if isinstance(value, (set, frozenset)) else str(value)
