"""A real Ray cluster of two nodes on loopback."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import psutil
import pytest
from processes import started
from tiny import assert_same_metrics, settings_for

import surefoot
from surefoot import InputError
from surefoot.config import load_config
from surefoot.launch.job import Job
from surefoot.launch.variables import variables_for_workers

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="the ray extra is not installed")

TOKEN = "hf_stand_in"
NODES = """
import sys
from ray.cluster_utils import Cluster
sizes = {"num_cpus": 1, "object_store_memory": 10**8}
cluster = Cluster(initialize_head=True, head_node_args=sizes | {"include_dashboard": False})
second = cluster.add_node(**sizes)
print(cluster.address, flush=True)
for _ in sys.stdin:
    cluster.remove_node(second, allow_graceful=False)
cluster.shutdown()
"""


@contextmanager
def two_nodes(home):
    """Yields the address, the environment, and a function that removes the second node."""
    # Without these, Ray looks for its own address outside, asks cloud metadata services and reports usage.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NODES], env=os.environ | environment, **pipes) as nodes:
        try:
            address = nodes.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, environment, lambda: print(file=nodes.stdin, flush=True)
        finally:
            for process in psutil.Process(nodes.pid).children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()


def test_workers_get_the_shells_token_and_losing_a_node_changes_nothing(llama, tmp_path, monkeypatch):
    (tmp_path / "neighbour.py").write_text("import time\ndef slowly(value):\n    time.sleep(0.03)\n    return value\n")
    (tmp_path / "mine.py").write_text(
        "import os\nfrom neighbour import slowly\n"
        "def score(tokens): return slowly(sum(tokens) % 7) + len(os.environ.get('HF_TOKEN', ''))\n"
    )
    changes = {"steps": 8, "checkpoint.every": 2, "optim.lr": 1e-4, "rewards": f"{tmp_path}/mine.py:score"}
    settings = settings_for(llama, output=str(tmp_path / "run"), **changes)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    unbroken = surefoot.train(**settings | {"output": tmp_path / "unbroken"})
    monkeypatch.delenv("HF_TOKEN")  # The nodes do not have it.
    assert unbroken.metrics[0]["reward"] >= len(TOKEN)
    with two_nodes(tmp_path) as (address, environment, remove_node):
        settings |= {"cluster": address, "workers": 2, "parallel": {"shard": "full"}}
        with started(settings, tmp_path, environment=environment | {"HF_TOKEN": TOKEN}) as command:
            command.reach(3)
            (tmp_path / "mine.py").unlink()  # The workers have their own copy.
            remove_node()
            status, said = command.finish()
    assert status == 0 and said.count("on 2 cpu workers") == 1 and "Going on with 1 of 2 workers" in said, said
    assert_same_metrics(command.run.metrics, unbroken.metrics)
    assert not [file for file in command.run.path.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]


def test_workers_get_only_the_variables_of_the_services_in_use():
    names = "HF_TOKEN WANDB_API_KEY MLFLOW_TRACKING_URI VLLM_API_KEY JUDGE_API_KEY MY_KEY AWS_SECRET_ACCESS_KEY PATH"
    environment = dict.fromkeys(names.split(), "1")
    assert list(variables_for_workers(load_config({}), environment)) == ["HF_TOKEN"]
    rewards = ["judge", {"name": "judge", "options": {"key_env": "MY_KEY"}}]
    config = load_config({"loggers": "wandb", "rollout.engine": "vllm", "rewards": rewards})
    passed = variables_for_workers(config, environment)
    assert list(passed) == ["HF_TOKEN", "WANDB_API_KEY", "VLLM_API_KEY", "JUDGE_API_KEY", "MY_KEY"]


def test_only_free_gpus_count(monkeypatch):
    from surefoot.launch import cluster

    def group(**settings):
        return cluster._WorkerGroup(Job("train", load_config(settings)), bool)

    nodes = [{"NodeID": name, "Alive": True, "Resources": {"CPU": 64.0, "GPU": 8.0}} for name in "abc"]
    # Ray leaves out a resource of which nothing is free.
    available = {"a": {"CPU": 64.0, "GPU": 8.0}, "b": {"CPU": 60.0, "GPU": 2.5}, "c": {"CPU": 8.0}}
    monkeypatch.setattr(cluster.ray, "nodes", lambda: nodes)
    monkeypatch.setattr("ray._private.state.available_resources_per_node", lambda: available)
    monkeypatch.setattr(cluster, "RELEASE_SECONDS", 0)
    assert group().num_workers == 10
    with pytest.raises(InputError, match=r"workers=16 is more than the 10 .* Other jobs hold 14 more"):
        group(workers=16)
