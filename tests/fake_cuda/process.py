"""Calls functions in a process that has the shim preloaded. It is slow to start, so give it all cases at once."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import traceback
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch


def obstacle():
    """Why fake CUDA tensors cannot be used here, or None."""
    if sys.platform != "linux":
        return "the shim for fake CUDA tensors is preloaded in Linux's way"
    if torch.version.cuda or torch.version.hip:
        return "the shim for fake CUDA tensors needs a CPU build of PyTorch"
    if not _compiler():
        return "the shim for fake CUDA tensors needs a C++ compiler"
    if not find_spec("triton"):
        return "the GPU's code needs Triton"
    return None


def _compiler():
    return shutil.which(os.environ.get("CXX", "c++"))


@cache
def _shim_folder():
    """It is removed when this process ends."""
    folder = tempfile.TemporaryDirectory(prefix="fake-cuda-")
    package = Path(torch.__file__).parent
    command = [_compiler(), "-std=c++20", "-shared", "-fPIC", Path(__file__).with_name("shim.cpp")]
    command += [f"-I{package}/include", f"-L{package}/lib", f"-Wl,-rpath,{package}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run([*command, "-o", f"{folder.name}/shim.so"], check=True)
    return folder


def run_preloaded(calls):
    """`calls` maps names to functions of importable modules, or partials of those. Returns their results by name.

    A call that raises gives an AssertionError with its traceback, and the others still run.
    """
    environment = os.environ | {"LD_PRELOAD": f"{_shim_folder().name}/shim.so", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "calls").write_bytes(pickle.dumps(calls))
        subprocess.run([sys.executable, "-m", "fake_cuda.process", folder], env=environment, check=True)
        return pickle.loads(Path(folder, "results").read_bytes())


def _main(folder):
    del os.environ["LD_PRELOAD"]  # Reward processes have no use for it.
    gc.disable()  # A peak must not depend on when the collector happens to run.
    calls = pickle.loads((folder / "calls").read_bytes())
    results = {}
    for name, call in calls.items():
        gc.freeze()  # A call's own collections then walk only what it has made.
        try:
            results[name] = call()
        except Exception:
            results[name] = AssertionError(traceback.format_exc())
    (folder / "results").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(0)  # Spares taking PyTorch down.
