from pathlib import Path

import pytest
import yaml

from surefoot.api import training_config
from surefoot.config.parse import value_of
from surefoot.importers import import_script
from surefoot.jobs.requests.request import Request


class Imported:
    """What `train` makes of an imported file."""

    def __init__(self, file, **options):
        self.text, warnings = import_script(file, **options)
        self.warnings = "\n".join(warnings)
        self.settings = yaml.safe_load(self.text)
        self.config = training_config(Request(self.settings))

    def assert_has(self, expected):
        assert {name: value_of(self.config, name) for name in expected} == expected


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, name="launch.sh", **options):
        Path(name).write_text(text)
        return Imported(Path(name), **options)

    return read
