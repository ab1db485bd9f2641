"""The endpoint on an engine that writes given replies."""

import asyncio
import functools
from contextlib import asynccontextmanager

import openai
from tiny import CHARACTERS, make_tokenizer

from surefoot.data.encode import Encoder
from surefoot.data.template import Template
from surefoot.rollout.agents.chat import EpisodeChat
from surefoot.rollout.server.app import ChatApi
from surefoot.rollout.server.chat import Notices
from surefoot.rollout.server.listening import listen, running
from surefoot.rollout.server.served import ServedChat
from surefoot.sampling.base import Engine, SamplingParams
from surefoot.sampling.completion import Completion, StopRules

QUESTION = [{"role": "user", "content": "what is the time?"}]
TOOLS = [{"type": "function", "function": {"name": "clock", "description": "tells", "parameters": {"type": "object"}}}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "clock", "arguments": {"zone": "x"}}}]}
TEMPLATES = (
    "deepseekv3 gemma3 gemma4 glm4_7 glm4moe gptoss lfm2_2_5 llama3_1 llama3_2 mistral_medium_3_5 mistral_v3 "
    "nemotron_3_nano olmo3_instruct phi4_mini qwen2_5 qwen3 qwen3_5_nothink qwen3_5_think qwen3_6 qwen3_coder"
)


class Scripted(Engine):
    """Writes the given replies, a token at a time."""

    def __init__(self, template):
        self.template = template
        self.replies = []
        self.prompts = []
        self.cancelled = asyncio.Event()

    async def generate(self, prompt, params, images=()):
        self.prompts.append(prompt.tolist())
        reply = self.replies.pop(0)
        completion = Completion(params, StopRules(self.template.stop_ids(None), self.template.decode))
        try:
            if reply is None:
                await asyncio.Event().wait()
            for token in self.template.tokens(reply) if isinstance(reply, str) else reply:
                await asyncio.sleep(0)
                if not completion.finish_reason:
                    completion.extend([token], [0.0])
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return completion.generation(0)


@asynccontextmanager
async def served(tokenizer=None, context=4000, as_episode=False):
    tokenizer = tokenizer or make_tokenizer(characters=CHARACTERS + "|")
    template = Template(tokenizer)
    engine = Scripted(template)
    encoder = Encoder(template, len(tokenizer), context)
    chat = ServedChat(engine, encoder, SamplingParams(0, 500))
    if as_episode:
        chat = EpisodeChat(engine, encoder, template, Notices(), SamplingParams(0, 500), 9)
    chat.model_name = "tiny"
    async with (
        running(ChatApi({"key": chat}.get), listen()) as base_url,
        openai.AsyncOpenAI(base_url=base_url, api_key="key", _strict_response_validation=True) as client,
    ):
        engine.chat = chat
        yield client, engine


def on_a_loop(test):
    return functools.wraps(test)(lambda *given, **named: asyncio.run(test(*given, **named)))


async def ask(client, messages=QUESTION, **options):
    return await client.chat.completions.create(model="tiny", messages=messages, **options)
