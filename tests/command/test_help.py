import argparse
import importlib
import re

import pytest

from fulmen.__main__ import USAGE


@pytest.mark.parametrize("command", re.findall(r"(?m)^  (\w+) ", USAGE))
def test_help_explains_the_command_and_each_option(command, monkeypatch):
    shown = []
    monkeypatch.setattr(argparse.ArgumentParser, "print_help", lambda parser: shown.append(parser))
    with pytest.raises(SystemExit):
        importlib.import_module(f"fulmen.command.{command}").main(["--help"])
    (parser,) = shown
    assert parser.description and f"fulmen {command}" in parser.format_help()
    assert [it.dest for it in parser._actions if not it.help or it.help.startswith(("default", "such as"))] == []
