"""Rewards, an environment and an agent that fail at random, by a hash of the reply. It imports nothing heavy."""

import os
import time
import zlib

from toy_agents import chat, user

WAYS = ["raises"] * 3 + ["dies", "gives nan", "gives too much", "hangs"] + ["right"] * 14 + ["wrong"] * 9
AGENT_WAYS = ["raises", "dies", "fills its context", "never ends", "right", "right", "right", "wrong"]


def fate(text, salt, ways=WAYS):
    return ways[zlib.crc32(f"{salt} {text}".encode()) % len(ways)]


def act(way):
    if way == "raises":
        raise KeyError("bad reply")
    if way == "dies":
        os._exit(3)
    if way == "hangs":
        time.sleep(60)
    return {"gives nan": float("nan"), "gives too much": 1e300, "right": 1.0, "wrong": 0.0}[way]


def fragile(completion, salt):
    return act(fate(completion, f"reward {salt}"))


class Fragile:
    def reset(self, row):
        self.salt = row["salt"]

    def step(self, reply):
        return "", act(fate(reply, f"environment {self.salt}")), True


def fragile_agent(prompt, salt, base_url, api_key):
    way = fate(chat(base_url, api_key, [user(prompt)])[0]["content"], salt, AGENT_WAYS)
    if way == "fills its context":
        chat(base_url, api_key, [user("c" * 300)])
    while way == "never ends":
        chat(base_url, api_key, [user("c")])
    return int(act(way))


def needs_an_a(completion):
    return float(completion.index("a") >= 0)
