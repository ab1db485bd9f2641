"""Gets a model's greedy answers from transformers, llama-server and Ollama, all on 127.0.0.1."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from typing import NamedTuple

MOST_TOKENS = 48
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Answer(NamedTuple):
    prompt: list[int] | tuple[str, int]
    """Its tokens. Ollama shows only its text and their number."""
    text: str
    has_ended: bool


def in_transformers(python, folder, chats):
    done = subprocess.run(
        [python, __file__, folder], input=json.dumps(chats), stdout=subprocess.PIPE, text=True, check=True
    )
    version, answers = json.loads(done.stdout)
    return version, [Answer(*answer) for answer in answers]


def _answer_here(folder, chats):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answers = []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        reply = model.generate(
            inputs["input_ids"], attention_mask=inputs["attention_mask"], do_sample=False, max_new_tokens=MOST_TOKENS
        )[0, len(prompt) :]
        answers.append([prompt, tokenizer.decode(reply, skip_special_tokens=True), len(reply) < MOST_TOKENS])
    return transformers.__version__, answers


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, port, route, log, variables=None):
    """Gives a function that posts to the server, once `route` answers."""

    def post(route, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        return json.load(_DIRECT.open(request, timeout=60))

    with log.open("w") as output, subprocess.Popen(command, env=variables, stdout=output, stderr=output) as server:
        try:
            while True:
                assert server.poll() is None, log.read_text()[-2000:]
                with suppress(OSError):
                    _DIRECT.open(f"http://127.0.0.1:{port}{route}", timeout=5)
                    break
                time.sleep(0.2)
            yield post
        finally:
            server.terminate()


def in_llama_server(gguf, chats):
    port = free_port()
    command = ["llama-server", "-m", gguf, "--host", "127.0.0.1", "--port", str(port), "--offline", "--jinja"]
    answers = []
    with serving([*command, "-c", "512", "-t", "1"], port, "/health", gguf.with_suffix(".log")) as post:
        for chat in chats:
            text = post("/apply-template", messages=chat)["prompt"]
            prompt = post("/tokenize", content=text, add_special=True)["tokens"]
            result = post("/v1/chat/completions", messages=chat, temperature=0, max_tokens=MOST_TOKENS)
            assert result["usage"]["prompt_tokens"] == len(prompt)
            (choice,) = result["choices"]
            answers.append(Answer(prompt, choice["message"]["content"], choice["finish_reason"] == "stop"))
    return answers


def in_ollama(folder, chats, home, most_tokens=MOST_TOKENS):
    port = free_port()
    home.mkdir(exist_ok=True)
    variables = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    variables = os.environ | variables | {"OLLAMA_NO_CLOUD": "1", "no_proxy": "127.0.0.1"}
    options = {"temperature": 0, "num_predict": most_tokens, "num_ctx": 512, "num_thread": 1}
    answers = []
    with serving(["ollama", "serve"], port, "/api/version", home / "ollama.log", variables) as post:
        created = subprocess.run(
            ["ollama", "create", "mine", "-f", "Modelfile"], cwd=folder, env=variables, capture_output=True, text=True
        )
        assert created.returncode == 0, created.stderr[-500:]
        for chat in chats:
            request = {"model": "mine", "messages": chat, "stream": False, "options": options}
            text = post("/api/chat", **request, _debug_render_only=True)["_debug_info"]["rendered_template"]
            result = post("/api/chat", **request)
            prompt = (text, result["prompt_eval_count"])
            answers.append(Answer(prompt, result["message"]["content"], result["done_reason"] == "stop"))
    return answers


if __name__ == "__main__":
    print(json.dumps(_answer_here(sys.argv[1], json.load(sys.stdin))))
