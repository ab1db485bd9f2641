"""Agents on the standard library alone, so that their processes start at once. As a script, this is one too."""

import json
import os
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from random import SystemRandom


def chat(base_url, api_key, messages, **options):
    body = json.dumps({"model": "any", "messages": messages, **options}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as response:
        return [choice["message"] for choice in json.load(response)["choices"]]


def user(text):
    return {"role": "user", "content": text}


def slow_tool(text):
    time.sleep(SystemRandom().uniform(0, 0.03))
    return user(str(len(text)))


def asks_once(prompt, base_url, api_key):
    return chat(base_url, api_key, [user(f"{prompt}?")])[0]["content"]


def converses(prompt, base_url, api_key, turns=3, keeps=("content", "reasoning_content")):
    messages = [{"role": "system", "content": "be brief"}, user(prompt)]
    for _ in range(turns):
        (reply,) = chat(base_url, api_key, messages)
        said = reply.get("reasoning_content", "") + reply["content"]
        messages += [{key: reply[key] for key in ("role", *keeps) if key in reply}, slow_tool(said)]
    return said


def drops_reasoning(prompt, base_url, api_key):
    return converses(prompt, base_url, api_key, keeps=["content"])


def summarises(prompt, base_url, api_key):
    said = converses(prompt, base_url, api_key, turns=2)
    summaries = chat(base_url, api_key, [user(f"sum up: {said}")], n=2)
    return converses(f"{prompt}, so far: {max(map(str, summaries))[-20:]}", base_url, api_key, turns=2)


def delegates(prompt, base_url, api_key):
    def sub_agent(name):
        slow_tool("")
        return converses(f"{prompt} as {name}", base_url, api_key, turns=2)

    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(sub_agent, ["x", "y"]))
    return converses(" and ".join(results), base_url, api_key, turns=1)


def any_kind(kind, prompt, base_url, api_key):
    return globals()[kind](prompt, base_url, api_key)


def misbehaves(how, base_url, api_key):
    if how == "silent":
        return 1.0
    chat(base_url, api_key, [user("c")])
    if how == "raises":
        raise KeyError("no such tool")
    if how == "dies":
        os._exit(3)
    if how == "hangs":
        time.sleep(60)
    if how == "is slow, but at work":
        for _ in range(4):
            time.sleep(0.6)
            chat(base_url, api_key, [user("c")])
    while how == "never ends":
        try:
            chat(base_url, api_key, [user("c")])
        except urllib.error.HTTPError as error:
            return float(json.load(error)["error"]["code"] == "too_many_calls")
    return {"gives nan": float("nan"), "gives text": "c"}.get(how, 0.5)


if __name__ == "__main__":
    print("a line that is not the result")
    reply = asks_once(json.load(sys.stdin)["prompt"], os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"])
    print(len(reply))


def never_the_same(base_url, api_key):
    return converses(str(SystemRandom().randrange(10**6)), base_url, api_key, turns=2)
