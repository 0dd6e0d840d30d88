"""Masking credentials in what we write: in text, in a command's words, and in nested settings.

A *token* is known by its form alone, and is masked everywhere. A *secret* is known by the name that it stands under,
which can mislead, so it is masked only in what is written for people to read.
"""

import copy
import re
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

MASK = "<hidden>"

# The patterns stay text, and `re` compiles each on first use: compiling them all would slow every import.
_TOKEN = r"""(?x)(?<![A-Za-z0-9])(?:
        hf_[A-Za-z0-9]{30,} | api_org_[A-Za-z0-9]{30,}                      # Hugging Face
      | gh[pousr]_[A-Za-z0-9]{30,} | github_pat_\w{30,} | glpat-[\w-]{20,}  # GitHub, GitLab
      | sk-(?:proj|ant|svcacct|admin|or)-[\w-]{20,} | sk-[A-Za-z0-9]{32,}   # OpenAI, Anthropic
      | [sr]k_(?:live|test)_[A-Za-z0-9]{20,}                                # Stripe
      | (?:AKIA|ASIA)[A-Z0-9]{16}\b | AIza[\w-]{35} | ya29\.[\w.-]{30,}     # AWS, Google
      | xox[abeprs]-[A-Za-z0-9-]{20,} | (?<=hooks\.slack\.com/services/)[\w/]{20,}
      | wandb_v1_\w{30,} | pypi-AgE[\w-]{30,} | dapi[0-9a-f]{32} | (?:gsk|npm|r8)_[A-Za-z0-9]{35,}
      | (?<![_-])eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}                   # a JSON web token
      | -----BEGIN[A-Z ]{0,20}PRIVATE\ KEY-----(?s:.*?)(?:-----END[A-Z ]{0,20}PRIVATE\ KEY-----|\Z)
    )"""
_URL_PASSWORD = r"(://[^\s/:@]{0,200}:)(?!\$\{)[^\s/]{1,500}(?=@)"
_URL_SIGNATURE = r"(?i)([?&](?:sig|signature|x-amz-signature|x-goog-signature)=)[^\s&\"']+"
_BEARER = r"\b(Bearer |Authorization['\"]?: ['\"]?(?:Basic|[Tt]oken) )[\w.~+/=-]{8,}"
_ASSIGNED_NAME = r"""(?<![\w.-])([\w.-]{1,100})["']?[ \t]{0,3}[=:][ \t]{0,3}"""
_ASSIGNED_VALUE = r""""([^"\n]*)"|'([^'\n]*)'|([^\s,;&"')\]}]+)"""
_WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
_LOOKS_RANDOM = r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=_-]{20,}"

_SECRET_NOUN = r"pass(word|wd|phrase)|pwd|secret|credentials?|authorization|(api|auth|access|secret)(key|token)"
# "token" and "key" are everyday words in machine learning, as in `pad_token` and `image_key`.
_ISSUER = (
    "api|access|o?auth|bearer|refresh|session|secret|private|licen[cs]e|encryption|signing|account|subscription"
    "|client|service|app|bot|security|hf|hub|huggingface|wandb|comet|neptune|mlflow|tracking|gh|git(hub|lab)?"
    "|slack|telegram|discord|openai|anthropic|aws|azure|gcp|kaggle|databricks"
)
_SHORTEST_TOKEN = 8
_NO_VALUES = ("", "none", "null", "true", "false", "???", MASK)


def is_secret(name: Any, value: Any) -> bool:
    """Whether a setting of this name holds a credential. A switch, or a reference such as `${oc.env:KEY}`, is none."""
    if not isinstance(name, str) or not isinstance(value, (str, bytes, int)):
        return False
    *before, noun = [word.lower() for word in re.findall(_WORD, name)] or [""]
    text = str(value)
    if text.lower() in _NO_VALUES or text.startswith("${"):
        return False
    if re.fullmatch(_SECRET_NOUN, noun):
        return noun in ("password", "passwd") or not isinstance(value, int)
    if noun not in ("token", "key") or isinstance(value, int):
        return False
    is_issued = re.fullmatch(_ISSUER, before[-1]) if before else noun == "token" and len(text) >= 8
    return bool(is_issued or re.fullmatch(_LOOKS_RANDOM, text))


def mask_tokens(text: str) -> str:
    """Mask what is a credential beyond doubt: a token of a known form, or a URL's password or signature."""
    if len(text) < _SHORTEST_TOKEN:  # a vocabulary among the hyperparameters has many such
        return text
    text = re.sub(_TOKEN, MASK, text)
    for pattern in (_URL_PASSWORD, _URL_SIGNATURE):
        text = re.sub(pattern, rf"\1{MASK}", text)
    return text


def mask_text(text: str) -> str:
    """Mask tokens, and the values in `api_key=...`, `"password": "..."` and `Bearer ...`."""
    text = re.sub(_BEARER, rf"\1{MASK}", mask_tokens(text))
    pieces, done = [], 0
    for name in re.finditer(_ASSIGNED_NAME, text):
        if name.start() < done or not is_secret(name[1], "a1" * 10):  # no value would be a secret under this name
            continue
        value = re.compile(_ASSIGNED_VALUE).match(text, name.end())
        if value and value.lastindex and is_secret(name[1], value[value.lastindex]):
            pieces += [text[done : value.start(value.lastindex)], MASK]
            done = value.end(value.lastindex)
    return "".join(pieces) + text[done:]


def mask_words(words: Iterable[str]) -> list[str]:
    """Mask a command's words, also in `--api-key VALUE`. The number of words stays."""
    masked, option = [], ""
    for word in words:
        name, equals, value = word.partition("=")
        if not word.startswith("--") and is_secret(option, word):
            masked.append(MASK)
        else:
            masked.append(f"{name}={MASK}" if equals and is_secret(name, value) else mask_text(word))
        option = word if word.startswith("-") and not equals else ""
    return masked


def mask_settings(settings: Any, convert_config: Callable[[Any], Any] | None = None) -> Any:
    """Mask tokens and secrets in nested dicts, lists and namespaces. A part with none is returned itself.

    Each OmegaConf config goes through `convert_config` first.
    """

    def mask(name: Any, value: Any) -> Any:
        if is_config(value):
            return value if convert_config is None else convert_config(value)
        return MASK if is_secret(name, value) else mask_text(value) if type(value) is str else value

    return _changed(settings, "", mask, set())


def mask_tokens_in(settings: Any) -> Any:
    """`mask_settings` for values that a program will be built from again: only tokens are masked."""
    return _changed(settings, "", lambda _, value: mask_tokens(value) if type(value) is str else value, set())


def without_masks(settings: Any) -> tuple[Any, list[str]]:
    """Settings with None for each value that is wholly masked, and the names of all that hold a mask."""
    names = []

    def unmask(name: Any, value: Any) -> Any:
        if type(value) is not str or MASK not in value:
            return value
        names.append(name)
        return None if value == MASK else value

    return _changed(settings, "", unmask, set()), names


def _changed(original: Any, name: Any, change: Callable[[Any, Any], Any], above: set[int]) -> Any:
    """Apply `change` to a value and to all within it. Only the containers that hold a changed value are copied."""
    value = change(name, original)
    if (items := entries(value)) is None or id(value) in above:  # the second holds itself
        return original if type(value) is type(original) is str and value == original else value
    if is_config(value) and (parent := vars(value).get("_parent")) is not None and id(parent) not in above:
        key = vars(value)["_metadata"].key  # a part of a config is pickled with all the rest
        if dict(entries(parent) or ()).get(key) is value:
            whole = _changed(parent, "", change, above)
            return dict(entries(whole) or ())[key]
    changes = {}
    for key, item in items:
        if (new := _changed(item, key if isinstance(key, str) else name, change, above | {id(value)})) is not item:
            changes[key] = new
    return _with_changes(value, changes) if changes else value


def is_config(value: Any) -> bool:
    """Whether this is one of OmegaConf's containers, which is not imported for the question."""
    return any(kind.__module__ == "omegaconf.basecontainer" for kind in type(value).__mro__)


def entries(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """What a container holds, by key, with a config's `${...}` as text. None for any other value."""
    if is_config(value):  # read from its nodes, since its own methods would call resolvers
        held = vars(value)["_content"]
        nodes = held.items() if isinstance(held, dict) else enumerate(held) if isinstance(held, list) else ()
        return [(key, node if is_config(node) else vars(node)["_val"]) for key, node in nodes]
    if isinstance(value, Mapping):
        return value.items()
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return enumerate(value)
    is_record = isinstance(value, (Namespace, SimpleNamespace))
    is_record = is_record or (hasattr(type(value), "__dataclass_fields__") and hasattr(value, "__dict__"))
    return vars(value).items() if is_record else None


def _with_changes(value: Any, changes: dict[Any, Any]) -> Any:
    """A copy of a container, of the same type where that can be had."""
    if is_config(value):
        from omegaconf import read_write

        with read_write(duplicate := copy.deepcopy(value)):
            for key, item in changes.items():
                duplicate[key] = item
        return duplicate
    if isinstance(value, (list, tuple)):
        items = [changes.get(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return {**value, **changes}
    duplicate = copy.copy(value)
    (duplicate if isinstance(value, dict) else vars(duplicate)).update(changes)
    return duplicate
