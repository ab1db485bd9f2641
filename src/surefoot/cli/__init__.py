"""The `surefoot` command and its subcommands."""
