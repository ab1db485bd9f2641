"""What an agent is given, what it leaves behind, and from where it may call."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import psutil
import pytest
import toy_agents
from real_templates import real_tokenizer
from rollout.endpoint import CALL, QUESTION, ask, on_a_loop, served
from tiny import trainer_for

from surefoot.rollout.agents.command import run_command
from surefoot.rollout.server.protocol import ChatRequest
from surefoot.rollout.tools import _trimmed


def test_each_episode_has_a_model_name_of_its_own_and_its_children_end_with_it(llama):
    def agent(base_url, api_key, model):
        toy_agents.asks_once("c", base_url, api_key)
        return f"{model} {subprocess.Popen(['sleep', '60']).pid}"

    with trainer_for(llama, agent=agent, rows=1) as trainer:
        _, (group,) = trainer.step(1)
        names, children = zip(*(episode.text.split() for episode in group.trajectories), strict=True)
        left = [each for each in psutil.process_iter(["status"]) if str(each.pid) in children]
        assert all(each.info["status"] == psutil.STATUS_ZOMBIE for each in left)
    assert len(set(names)) == 4


@on_a_loop
async def test_only_replies_that_were_delivered_are_trained():
    async with served(as_episode=True) as (_, engine):
        chat = engine.chat
        engine.replies = [f"{letter}<|end|>" for letter in "cdef"]
        chat.start(ChatRequest(messages=[toy_agents.user("given up")]), False, None).cancel()
        request = ChatRequest(messages=QUESTION)
        for timed_out in [chat.start(request, False, None) for _ in range(3)]:
            timed_out.cancel()
        seen = await asyncio.gather(*[chat.start(request, is_retry, None) for is_retry in (True, True, False)])
    assert [call.replies[0]["content"] for call in seen] == ["d", "e", "f"]
    assert chat.calls() == seen


def test_a_command_ends_at_its_exit_and_only_the_tail_of_its_output_is_kept():
    script = "sleep 5 & head -c 100000000 /dev/zero | tr '\\0' '\\n' >&2; echo last >&2; echo $!"
    tracemalloc.start()
    status, helper, error = run_command(["sh", "-c", script], "", os.environ)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    psutil.Process(int(helper)).kill()  # It is still alive, and holds the pipes.
    assert (status, error) == (0, "last") and peak < 8e7


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "glm4_7", "qwen2_5"])
@on_a_loop
async def test_a_tools_schema_is_shown_and_read_as_given(name, public_data):
    properties = {"zone": {"$ref": "#/$defs/zone"}, "note": {"type": ["string", "null"], "default": None}}
    parameters = {"type": "object", "properties": properties, "$defs": {"zone": {"enum": ["1", "2"]}}}
    tools = [{"type": "function", "function": {"name": "clock", "description": "tells", "parameters": parameters}}]
    call = CALL | {"tool_calls": [{"function": {"name": "clock", "arguments": {"zone": "1"}}}]}
    tokenizer = real_tokenizer(public_data, name)
    async with served(tokenizer) as (client, engine):
        engine.replies = [engine.template.writer.turn(QUESTION, call, tools)[1]]
        (made,) = (await ask(client, tools=tools)).choices[0].message.tool_calls
    assert json.loads(made.function.arguments) == {"zone": "1"}
    assert engine.prompts[0] == tokenizer.apply_chat_template(QUESTION, tools, add_generation_prompt=True)["input_ids"]


def test_a_schema_with_a_reference_or_alternatives_at_its_root_keeps_its_parameters():
    zone = {"type": "object", "properties": {"zone": {"type": "string"}}}
    assert _trimmed({"$ref": "#/$defs/at", "$defs": {"at": zone}})["properties"] == zone["properties"]
    assert _trimmed({"oneOf": [zone, {"type": "object"}]})["oneOf"] == [zone, {"type": "object"}]


def test_the_endpoint_is_on_loopback_unless_another_address_is_given(llama):
    def agent(base_url, api_key):
        toy_agents.asks_once("c", base_url, api_key)
        return base_url

    for settings, start in (({}, "http://127.0.0.1:"), ({"endpoint.host": "127.0.0.2"}, "http://127.0.0.2:")):
        with trainer_for(llama, agent=agent, rows=1, **settings) as trainer:
            assert trainer.step(1)[1][0].trajectories[0].text.startswith(start)


NAMESPACES = """
ip link set lo up
unshare --net sleep 600 & other=$!
trap 'kill $other' EXIT
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
ip link add near type veth peer name far netns $other
ip address add 10.9.0.1/24 dev near
ip link set near up
nsenter -t $other -n sh -ec 'ip address add 10.9.0.2/24 dev far; ip link set far up'
"$1" -m surefoot train model="$2" data=rows.jsonl "agent=cmd:nsenter -t $other -n $1 $3" output=run steps=1 \\
    rollout.samples=4 rollout.max_tokens=9 precision=fp32 device=cpu endpoint.host=0.0.0.0 endpoint.url=http://10.9.0.1
"""


def test_an_agent_in_another_network_namespace_trains(llama, tmp_path):
    """The trainer has a namespace of its own too, so nothing outside can reach it."""
    probe = ["unshare", "--net", "ip", "link", "add", "near", "type", "veth", "peer", "name", "far"]
    if (
        not all(map(shutil.which, ("unshare", "nsenter", "ip")))
        or subprocess.run(probe, capture_output=True).returncode
    ):
        pytest.skip("this user cannot make network namespaces")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "cd"}\n')
    command = ["unshare", "--net", "sh", "-ec", NAMESPACES, "-", sys.executable, llama, toy_agents.__file__]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    line = json.loads((tmp_path / "run" / "metrics.jsonl").read_text())
    assert line["grader_errors"] == 0 and line["grad_norm"] > 0
