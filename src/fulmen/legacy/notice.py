"""The one message that a 1.9 program gets under the 2.x dialect."""

from typing import Any

from fulmen.utilities.rank_zero import rank_zero_warn


def notice(trainer: Any, signs: list[str]) -> None:
    if signs and not trainer.dialect.legacy_api and not vars(trainer).get("_told_of_19"):
        trainer._told_of_19 = True
        rank_zero_warn(
            f"This program uses Lightning 1.9's API ({', '.join(dict.fromkeys(signs))}). That works, with the defaults"
            " of 2.x. For those of 1.9, start it with `fulmen run --dialect 1.9` or set FULMEN_DIALECT=1.9."
        )
