"""Found ahead of any installed Lightning while the alias is on. It hands its name to fulmen."""

from fulmen.names.finder import take_over

take_over(__name__)
