"""The training kernels go through Inductor and Triton to machine code for an A100 and an H100, with neither there."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
"""The most that one block can have."""
OTHERS = ["rms_norm", "rotary", "swiglu", "head", "attention_with_sinks", "attention_with_a_cap"]
SLOW = pytest.mark.skipif(not os.environ.get("SUREFOOT_TEST_ALL"), reason="`make test-all` runs this")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the other tests build and run them")


def build(arch, operations):
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_training_kernels.py"), str(arch), *operations]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("arch", "operations"),
    [(90, ["attention"]), pytest.param(90, OTHERS, marks=SLOW), pytest.param(80, ["attention", *OTHERS], marks=SLOW)],
)
def test_they_fit_in_shared_memory_and_use_no_atomics(arch, operations):
    built = build(arch, operations)
    assert list(built) == operations
    for name, found in built.items():
        assert found["graphs"] == 2 and len(found["shared_bytes"]) >= 2, name
        assert max(found["shared_bytes"]) <= SHARED_MEMORY[arch], name
        assert not found["atomics"], name


@SLOW
@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_the_draw_stores_no_row_of_the_vocabulary(arch):
    found = build(arch, ["draw"])["draw"]
    assert max(found["shared_bytes"]) <= SHARED_MEMORY[arch]
    assert not found["atomics"]
    widths = [math.prod(map(int, re.findall(r"\b\d+", shape))) for shape in found["shapes"]]
    assert 0 < max(widths) < 1000, found["shapes"]
