"""Finds the commands that a shell script would run. Nothing is run, and our environment is not read."""

from surefoot.importers.shell.interpreter import Command, Script, read_script
from surefoot.importers.shell.unknown import as_written, is_known, unset_names

__all__ = ["Command", "Script", "as_written", "is_known", "read_script", "unset_names"]
