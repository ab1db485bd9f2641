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

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="the ray extra is not installed")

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


def test_losing_a_node_changes_nothing(llama, tmp_path):
    (tmp_path / "neighbour.py").write_text("import time\ndef slowly(value):\n    time.sleep(0.03)\n    return value\n")
    (tmp_path / "mine.py").write_text(
        "from neighbour import slowly\ndef score(tokens): return slowly(sum(tokens) % 7)\n"
    )
    changes = {"steps": 8, "checkpoint.every": 2, "optim.lr": 1e-4, "rewards": f"{tmp_path}/mine.py:score"}
    settings = settings_for(llama, output=str(tmp_path / "run"), **changes)
    unbroken = surefoot.train(**settings | {"output": tmp_path / "unbroken"})
    with two_nodes(tmp_path) as (address, environment, remove_node):
        settings |= {"cluster": address, "workers": 2, "parallel": {"shard": "full"}}
        with started(settings, tmp_path, environment=environment) as command:
            command.reach(3)
            (tmp_path / "mine.py").unlink()  # The workers have their own copy.
            remove_node()
            status, said = command.finish()
    assert status == 0 and said.count("on 2 cpu workers") == 1 and "Going on with 1 of 2 workers" in said, said
    assert_same_metrics(command.run.metrics, unbroken.metrics)
