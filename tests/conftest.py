import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("SUREFOOT_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SUREFOOT_TEST_DATA does not point to a folder of the public data sets")
    return Path(folder)
