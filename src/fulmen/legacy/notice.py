"""The one message that a 1.9 program gets under the 2.x dialect."""

from fulmen.trainer.context import RunContext
from fulmen.utilities.rank_zero import rank_zero_warn


def notice(context: RunContext, signs: list[str]) -> None:
    if signs and not context.dialect.old_hooks and "1.9" not in context.notices:
        context.notices.add("1.9")
        rank_zero_warn(
            f"This program uses Lightning 1.9's API ({', '.join(dict.fromkeys(signs))}). That works, with the defaults"
            " of 2.x. For those of 1.9, start it with `fulmen run --dialect 1.9` or set FULMEN_DIALECT=1.9."
        )
