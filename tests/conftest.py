import gc
import os
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

# Tiny models gain nothing from threads, and lose much when reward processes compete with them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# The tests start hundreds of Pythons, and each would compile our source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collecting imports lasts for the whole run, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)  # Python's default of 700 collects many times in each tiny run.
        gc.enable()


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither process is left with one of them at the end."""
    longest = [
        "test_workers.py",
        "test_local.py",
        "test_every_setting.py",
        "test_cluster.py",
        "test_docs.py",
        "test_steps.py",
    ]
    places = {name: place for place, name in enumerate(longest)}
    items.sort(key=lambda item: places.get(item.path.name, len(longest)))


@pytest.fixture(scope="module", autouse=True)
def collect_garbage():
    """Freezes what a file's tests have imported or cached, so that later collections need not walk it."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def shared_graders():
    """For the files that train often, and do not look at reward processes."""
    from tiny import sharing_graders

    with sharing_graders():
        yield


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("SUREFOOT_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SUREFOOT_TEST_DATA does not point to a folder of the public data sets")
    return Path(folder)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder of a tiny random model of the given family."""
    from tiny import save_model
    from tiny_families import favour_two_experts, save_family
    from tiny_vlm import VISION_FAMILIES, save_vlm

    @cache
    def folder_of(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "windowed":
            return save_model(folder, "gemma2", sliding_window=5)  # Every second layer has the window.
        if family == "lopsided":
            return save_family(folder, "gpt_oss", edit=favour_two_experts)
        if family.endswith("-scorer"):
            return save_model(folder, family.removesuffix("-scorer"), classifier=True, num_labels=1)
        return (save_vlm if family in VISION_FAMILIES else save_family)(folder, family)

    return folder_of


@pytest.fixture(scope="session")
def llama(models):
    return models("llama")


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """It has the characters and the positions for tool calls."""
    from tiny import CHARACTERS, make_tokenizer, save_model

    tokenizer = make_tokenizer(characters=CHARACTERS + "()*E'|")
    return save_model(
        tmp_path_factory.mktemp("roomy"), tokenizer=tokenizer, vocab_size=70, max_position_embeddings=4000
    )


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    """It can read and write any text."""
    from real_templates import tokenizer_for
    from tiny import TEMPLATE, save_model

    tokenizer = tokenizer_for(TEMPLATE)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8000, "hidden_size": 32, "head_dim": 32}
    return save_model(tmp_path_factory.mktemp("bytes"), tokenizer=tokenizer, num_attention_heads=1, **ends, **sizes)


@pytest.fixture(scope="session")
def device():
    """A GPU if there is one."""
    from surefoot.device import select_device

    return select_device("auto", 0)


@pytest.fixture
def graphs(device, monkeypatch):
    """Counts the graphs that are compiled. They are only traced, except on a GPU or under `make test-all`."""
    import torch

    from surefoot.ops import compiled

    inductor = device.type != "cpu" or bool(os.environ.get("SUREFOOT_TEST_ALL"))
    state = SimpleNamespace(count=0, inductor=inductor, device=device)

    def backend(graph, inputs):
        state.count += 1
        if state.inductor:
            return torch._TorchCompileInductorWrapper(None, compiled.INDUCTOR_OPTIONS, False)(graph, inputs)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(compiled, "_backend", lambda: {"backend": backend})
    compiled._compile.cache_clear()
    yield state
    compiled._compile.cache_clear()
    torch._dynamo.reset()


@pytest.fixture
def plain_cpu(monkeypatch):
    """Models that are loaded from now on use none of the CPU's kernels, as is needed to stand in for a GPU."""
    from surefoot.models.probing import probe

    monkeypatch.setattr(probe, "_choose_cpu_kernels", lambda backbone, capabilities: capabilities)
