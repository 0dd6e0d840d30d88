"""The subcommands of `fulmen`. Each module has `main(arguments) -> exit status`."""
