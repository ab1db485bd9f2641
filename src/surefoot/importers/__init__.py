"""Turns another tool's launch script into a config. The script is read, and never run."""

import textwrap
from pathlib import Path

import yaml

from surefoot.config import load_config
from surefoot.config.ignored import ignored_settings
from surefoot.config.parse import merge
from surefoot.config.refusals import IMPORTED
from surefoot.errors import InputError
from surefoot.importers import deepspeed_chat, llm_tuning, swift, verl
from surefoot.importers.ledger import Ledger
from surefoot.importers.shell import read_commands

TOOLS = {"verl": verl, "ms-swift": swift, "LLM-Tuning": llm_tuning, "DeepSpeed-Chat": deepspeed_chat}


def import_script(path: Path) -> tuple[str, list[str]]:
    """The config as YAML, whose comments account for every flag, and what the user should be warned of."""
    found = [(name, each) for each in read_commands(path) for name, tool in TOOLS.items() if tool.recognises(each)]
    if not found:
        raise InputError(f"{path} holds no training command of {', '.join(TOOLS)}. See docs/migrating.md.")
    name, command = found[0]
    ledger = Ledger(command)
    TOOLS[name].convert(ledger)
    ledger.close()
    settings = merge({}, ledger.settings)
    try:
        ignored = ignored_settings(load_config(settings))
    except InputError as error:
        raise InputError(f"{path} gives settings that are not valid: {error}") from None
    for setting, rule in ignored.items():
        if rule.fix:  # Training would refuse it.
            section, _, key = setting.partition(".")
            value = settings[section].pop(key)
            ledger.entries["Not needed"].append((f"the setting {setting}", f"{value} is left out, as {rule.reason}"))
    warnings = [f"{flag} is unsupported: {why}" for flag, why in ledger.entries["Unsupported"]] + ledger.warnings
    warnings += [f"The script has {len(found)} training commands; only the first was read."] * (len(found) > 1)
    lines = [f"{IMPORTED} for {name}.", *(f"Check: {each}" for each in ledger.warnings)]
    for heading, entries in ledger.entries.items():
        lines += ["", f"{heading}:", *(f"  {flag}: {note}" for flag, note in entries)] if entries else []
    # Whatever the script holds stays inside its comment.
    comments = "\n".join("".join(each if each.isprintable() else " " for each in line) for line in lines)
    body = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    return f"{body}\n{textwrap.indent(comments, '# ', lambda _: True)}\n".replace("# \n", "#\n"), warnings
