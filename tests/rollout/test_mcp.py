"""The tools of a real MCP server."""

import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from processes import wait_until
from scripted_turns import call, play
from tiny import trainer_for

from surefoot import InputError
from surefoot.rollout.tools import describe_tools

SERVER = [sys.executable, str(Path(__file__).parents[1] / "mcp_server.py")]


def observations(trajectory):
    return [turn["content"] for turn in trajectory.turns if turn["role"] == "tool"]


def test_each_episode_has_its_own_server_of_a_command(roomy):
    scripts = [
        [call("tally", amount=2), call("fail", how="raise"), call("tally", amount=3), "done"],
        [call("tally", amount=7), call("fail", how="die"), "done"],
    ]
    with trainer_for(roomy, tools=f"mcp:{shlex.join(SERVER)}") as trainer:
        group, _ = play(trainer, scripts)
        left = [each for each in psutil.Process().children(recursive=True) if each.status() != psutil.STATUS_ZOMBIE]
        assert SERVER not in [each.cmdline() for each in left]
    parameters = {"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]}
    function = {"name": "tally", "description": "Adds to the total.", "parameters": parameters}
    assert group.example.tools[0]["function"] == function
    (first, error, second), (own, death) = map(observations, group.trajectories)
    assert (first, second, own) == ("2", "5", "7") and error.startswith("Error: ") and "it went wrong" in error
    assert "server failed" in death and [each.tool_failures for each in group.trajectories] == [0, 1]


def test_structured_content_is_shown_and_a_result_that_breaks_its_schema_costs_only_itself(roomy):
    script = [call("tally", amount=2), call("weigh", as_promised=True), call("weigh", as_promised=False)]
    with trainer_for(roomy, tools=f"mcp:{shlex.join(SERVER)}") as trainer:
        group, _ = play(trainer, [[*script, call("tally", amount=3), "done"]])
    first, whole, broken, last = observations(group.trajectories[0])
    assert (first, whole, last) == ("2", 'Weighed.\n{"grams": 7}', "5")
    assert broken.startswith("Error: ") and group.trajectories[0].tool_failures == 0


def test_a_server_at_a_url_stands_beside_functions(roomy):
    def double(number: int):
        return 2 * number

    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = placeholder.getsockname()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    with subprocess.Popen([*SERVER, str(address[1])]) as server:
        try:
            wait_until(is_listening, 60)
            with trainer_for(roomy, tools=[f"mcp:http://127.0.0.1:{address[1]}/mcp", double]) as trainer:
                group, _ = play(trainer, [[call("tally", amount=2) + call("double", number=4), "done"]])
                server.kill()
                server.wait()
                lost, _ = play(trainer, [[call("tally", amount=2), "done"]])
        finally:
            server.kill()
    assert observations(group.trajectories[0]) == ["2", "8"]
    assert "cannot be reached" in observations(lost.trajectories[0])[0] and lost.trajectories[0].tool_failures == 1


@pytest.mark.parametrize(
    ("tool", "message"),
    [("mcp:true", "did not list its tools"), ("mcp:no-such-server", "No such file"), ("mcp:", "Write it as in")],
)
def test_what_is_no_server_is_refused(tool, message):
    with pytest.raises(InputError, match=message):
        describe_tools([tool])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(InputError, match=r"pip install '\.\[mcp\]'"):
        describe_tools(["mcp:true"])
