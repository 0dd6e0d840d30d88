"""The `fulmen` command."""

import importlib
import os
import sys

USAGE = """usage: fulmen COMMAND ...

commands:
  run      run a Python program, with Lightning's packages resolving to fulmen
  install  install packages that are built on Lightning, with fulmen in its place
  check    list what a project uses from Lightning that fulmen lacks
  inspect  show what a checkpoint holds, without running code from it
  export   write a checkpoint's weights as a safetensors file, or as a folder for peft
  runs     list the runs below a folder
  show     tell what it takes to repeat a run
  watch    follow runs while they train
  report   write a web page that compares runs
  diff     show where two checkpoints or runs differ
  verify   find out whether a program repeats and resumes exactly
  doctor   check that this machine or cluster can train, save and resume

`fulmen COMMAND --help` tells more. `fulmen --version` prints the version.
The manual is in the docs folder of fulmen's repository. It begins with docs/tutorial.md."""
COMMANDS = [line.split()[0] for line in USAGE.splitlines() if line.startswith("  ")]


def main() -> int:
    """Run the command in `sys.argv`, and return its exit status."""
    command, *arguments = sys.argv[1:] or [""]
    if command in COMMANDS:
        try:
            status = importlib.import_module(f"fulmen.command.{command}").main(arguments)
            sys.stdout.flush()
        except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        return status
    if command in ("-h", "--help", "--version"):
        print(f"fulmen {sys.modules['fulmen'].__version__}" if command == "--version" else USAGE)
        return 0
    print(f"fulmen: {command!r} is not a command.\n\n{USAGE}" if command else USAGE, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
