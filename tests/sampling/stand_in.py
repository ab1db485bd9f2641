"""Answers the routes that surefoot uses as vLLM does, from a transformers model. POST /fault makes it misbehave."""

import argparse
import base64
import json
import os
import pickle
import socket
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper


class StandIn(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, folder, socket_file=None):
        if socket_file:
            self.address_family, self.server_port = socket.AF_UNIX, 0
            self.server_bind = lambda: self.socket.bind(socket_file)
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.model, self.version = folder, AutoModelForCausalLM.from_pretrained(folder), "default"
        self.url, self.adapters, self.faults, self.routes = f"http://127.0.0.1:{self.server_port}", {}, {}, []
        self.lock = threading.Lock()
        self.key = os.environ.get("VLLM_API_KEY")
        self.masked = []
        self.model.lm_head.weight = torch.nn.Parameter(self.model.lm_head.weight.clone())
        self.logits = cache(lambda name, ids: self.adapters.get(name, self.model)(torch.tensor([ids])).logits[0, -1])

    def answer(self, route, body):
        self.routes.append(route)
        match route:
            case "/fault":
                self.faults |= body
            case _ if self.faults.get("engine dead"):
                return 503
            case _ if route in self.faults.get("fails", ()):
                return 500
            case "/inference/v1/generate":
                return self.generate(body)
            case "/v1/completions":
                return self.score(body["prompt"])
            case "/detokenize":
                return {"prompt": AutoTokenizer.from_pretrained(self.folder).decode(body["tokens"])}
            case "/update_weights" if self.faults.get("unknown weight"):
                return 500
            case "/update_weights":
                self.load(body["update_info"])
            case "/start_weight_update":
                self.arrived = set()
            case "/collective_rpc" if body["method"] == "surefoot_missing":
                missing = {name for name, _ in self.model.named_parameters()} - self.arrived
                if self.model.config.tie_word_embeddings:
                    missing.discard("lm_head.weight")
                return {"results": [json.dumps(sorted(missing))]}
            case "/finish_weight_update":
                if self.model.config.tie_word_embeddings and not self.faults.get("stale head"):
                    self.model.lm_head.weight.copy_(self.model.get_input_embeddings().weight)
            case "/collective_rpc" if body["method"] == "surefoot_mask":
                self.masked = json.loads(body["args"][0])
            case "/collective_rpc":
                return {"results": [self.model.lm_head.weight[:, : int(body["args"][0])].double().sum().item()]}
            case "/update_weight_version":
                self.version = body["new_version"]
            case "/weight_info":
                return {"weight_version": self.version}
            case "/reset_prefix_cache" | "/reset_prefix_cache?reset_running_requests=true":
                held_by = self.faults.get("blocks held by")
                if held_by == "a transfer" or (held_by == "a request" and "running" not in route):
                    return {"success": False}
                self.logits.cache_clear()
                return {"success": True}
            case "/v1/load_lora_adapter":
                self.last_adapter = body
                base = AutoModelForCausalLM.from_pretrained(self.folder)
                self.adapters.setdefault(body["lora_name"], PeftModel.from_pretrained(base, body["lora_path"]))
            case "/v1/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
            case "/v1/models":
                return {"data": [{"id": name} for name in ("surefoot", *self.adapters)]}
        return {}

    def load(self, info):
        """A test's IPC handle is the tensor itself."""
        if "path" in info:
            tensors = load_file(info["path"])
        else:
            handles = pickle.loads(base64.b64decode(info["ipc_handles_pickled"]))
            tensors = {name: each["gpu"] for name, each in zip(info["names"], handles, strict=True)}
            assert [list(tensor.shape) for tensor in tensors.values()] == info["shapes"]
        self.arrived |= tensors.keys()
        self.model.load_state_dict(tensors, strict=False)

    def score(self, prompt):
        if statuses := self.faults.get("statuses"):
            return statuses.pop()
        logprobs = self.model(torch.tensor([prompt])).logits[0].log_softmax(1)
        entries = [{str(token): {"logprob": logprobs[at, token].item()}} for at, token in enumerate(prompt[1:])]
        return {"choices": [{"prompt_logprobs": [None, *entries]}]}

    def generate(self, body):
        if self.faults.get("die"):
            os._exit(1)
        if statuses := self.faults.get("statuses"):
            return statuses.pop()
        settings, tokens, logprobs = body["sampling_params"], [], []
        if len(settings["logit_bias"] or ()) > 1024:
            return 400
        generator = torch.Generator().manual_seed(settings["seed"])
        while len(tokens) < settings["max_tokens"] and not set(tokens) & set(settings["stop_token_ids"]):
            logits = self.logits(body.get("model"), (*body["token_ids"], *tokens)).clone()
            logits[self.masked] = -torch.inf
            for token, bias in (settings["logit_bias"] or {}).items():
                logits[int(token)] += bias
            logits = TopKLogitsWarper(settings["top_k"] or len(logits))(None, logits / (settings["temperature"] or 1))
            own = TopPLogitsWarper(settings["top_p"])(None, logits[None])[0].log_softmax(0)
            tokens.append(
                int(own.exp().multinomial(1, generator=generator) if settings["temperature"] else own.argmax())
            )
            logprobs.append({"token_id": tokens[-1], "logprob": own[tokens[-1]].item()})
        return {"choices": [{"token_ids": tokens, "logprobs": {"content": logprobs}, "finish_reason": "stop"}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        is_guarded = self.server.key and self.path.startswith(("/v1", "/inference"))
        answer = 401
        if not is_guarded or self.headers["Authorization"] == f"Bearer {self.server.key}":
            with self.server.lock, torch.no_grad():
                answer = self.server.answer(self.path, body)
        if answer != "hang up":
            self.send_response(answer if isinstance(answer, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b"" if answer == "headers only" else json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--uds")
    given = parser.parse_known_args()[0]
    StandIn(given.model, given.uds).serve_forever()
