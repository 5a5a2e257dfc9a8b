"""Loopback stand-ins for vLLM and SGLang, with their traps. They sample from the real weights they are given.

vLLM's answers are filled-in copies of vllm_answers.json, recorded from vLLM 0.32.0 on CPU.
Those that the file lacks follow the source of 0.35.
SGLang's follow the source of 1.0.1, and were never seen on a wire.
"""

import asyncio
import contextlib
import copy
import json
import socket
import threading
import time
from pathlib import Path

import torch
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from rl.model.loading import load_model
from rl.protocol.http import HttpServer

RECORDED = json.loads(Path(__file__).with_name("vllm_answers.json").read_text())
_LOADING = threading.Lock()


def load(folder):
    # transformers patches its own classes while it loads, so two threads must not.
    with _LOADING:
        return load_model(Path(folder), "cpu")


def recorded(name, **fields):
    status, body = copy.deepcopy(RECORDED[name])
    return status, {**body, **fields} if fields else body


class StandIn:
    """`calls` has the route of each request, and `sampled` a (label, body) for each completion.

    `await hook(route, body)` sees each request first, and may answer it with (status, JSON).
    """

    max_model_len = 256

    def __init__(self, model, *, key=None, raw_logprobs=False, lora=False, hook=None):
        self.path, self.key, self.raw_logprobs, self.lora, self.hook = model, key, raw_logprobs, lora, hook
        self.calls, self.sampled = [], []
        self.is_down = False
        self.base_url = None
        self.restart()

    def restart(self):
        """As if between two requests, so that no connection breaks."""
        self.model = self.cached = load(self.path)
        self.label, self.adapters = "default", {}
        self.is_paused = self.is_broken = False
        self.aborts = 0

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        with contextlib.suppress(ClientDisconnect):
            body = {**json.loads(await request.body() or "{}"), **request.query_params}
            status, answer = await self.answer(request.url.path, body, request.headers.get("authorization"))
            await JSONResponse(answer, status)(scope, receive, send)

    async def answer(self, route, body, authorization):
        self.calls.append(route)
        aborts = self.aborts
        if self.hook and (answer := await self.hook(route, body)):
            return answer
        if self.is_down:
            return 503, ""
        if self.key and route.startswith("/v1") and authorization != f"Bearer {self.key}":
            return recorded("unauthorized")
        if route == "/health":
            return recorded("health")
        if route != "/v1/completions":
            handler = getattr(self, "on_" + route[1:].replace("/", "_"), None)
            return handler(body) if handler else recorded("no_route")
        deadline = time.monotonic() + 5
        while self.is_paused and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        self.is_down = self.is_down or self.is_broken
        if self.is_down or self.is_paused:
            return 503, ""
        return recorded("aborted") if self.aborts != aborts else self.complete(body)

    @torch.no_grad()
    def sample(self, body, adapter):
        self.sampled.append((adapter or self.label, body))
        model = self.adapters[adapter] if adapter else self.cached
        generator = torch.Generator().manual_seed(body["seed"])
        tokens, logprobs, reason = [], [], "length"
        while reason == "length" and len(tokens) < body["max_tokens"]:
            logits = model(input_ids=torch.tensor([body["prompt"] + tokens])).logits[0, -1]
            tempered = (logits / body["temperature"]).log_softmax(-1)
            tokens.append(int(torch.multinomial(tempered.exp(), 1, generator=generator)))
            logprobs.append(float((logits.log_softmax(-1) if self.raw_logprobs else tempered)[tokens[-1]]))
            reason = "stop" if tokens[-1] == model.config.get_text_config().eos_token_id else reason
        status, answer = recorded("completion")
        text = "".join(chr(33 + token) for token in tokens if token < 94)
        answer["choices"][0].update(token_ids=tokens, finish_reason=reason, text=text)
        answer["choices"][0]["logprobs"]["token_logprobs"] = logprobs
        return status, answer

    def on_v1_models(self, body):
        status, answer = recorded("models_with_adapter")
        base, adapter = answer["data"]
        base.update(id=str(self.path), owned_by=type(self).__name__.lower())
        return status, {**answer, "data": [base, *({**adapter, "id": name} for name in self.adapters)]}

    def pause(self, mode):
        self.is_paused = True
        self.aborts += mode == "abort"


class Vllm(StandIn):
    dtype, version = "float32", "0.35.0"
    asleep = frozenset()
    """Which of its weights and kv_cache it has given up."""

    def on_version(self, body):
        return 200, {"version": self.version}

    def on_sleep(self, body):
        self.pause(body.get("mode", "abort"))
        self.asleep, self.cached = frozenset(["weights", "kv_cache"]), None
        if body.get("level") == "2":
            self.model = None
        return 200, {"status": "sleeping"}

    def on_wake_up(self, body):
        if self.asleep:
            self.asleep -= {body["tags"]} if "tags" in body else self.asleep
            self.is_paused, self.cached = bool(self.asleep), self.model
            # It would sample from whatever its memory holds.
            self.is_broken = not self.asleep and self.model is None
        return 200, {"status": "sleeping" if self.asleep else "awake"}

    def on_server_info(self, body):
        settings = f"model='tiny', kv_cache_dtype=auto, dtype=torch.{self.dtype}, max_seq_len=256"
        return 200, {"vllm_config": settings, "vllm_env": {}, "system_env": {}}

    def complete(self, body):
        if body["model"] not in (str(self.path), *self.adapters):
            return recorded("no_model")
        if len(body["prompt"]) >= self.max_model_len:
            return recorded("prompt_too_long")
        room = min(body["max_tokens"], self.max_model_len - len(body["prompt"]))
        adapter = body["model"] if body["model"] in self.adapters else None
        return self.sample({**body, "max_tokens": room}, adapter)

    def on_weight_info(self, body):
        return recorded("weight_info", weight_version=self.label)

    def on_pause(self, body):
        self.pause(body.get("mode", "abort"))
        return recorded("pause")

    def on_collective_rpc(self, body):
        assert body["method"] == "reload_weights" and self.is_paused and "weights" not in self.asleep
        folder = Path(body["kwargs"]["weights_path"])
        self.is_broken = not folder.is_dir()
        if self.is_broken:
            return recorded("failed_reload")
        # A part of a folder is taken without complaint, and the cache goes on answering for the old weights.
        if (folder / "model.safetensors").exists():
            self.model = load(folder)
        return recorded("collective_rpc")

    def on_reset_prefix_cache(self, body):
        self.cached = self.model
        return recorded("reset_prefix_cache")

    def on_update_weight_version(self, body):
        self.label = body["new_version"]
        return recorded("update_weight_version", new_version=self.label)

    def on_resume(self, body):
        self.is_paused = False
        return recorded("resume")

    def on_v1_load_lora_adapter(self, body):
        assert not self.asleep
        if not self.lora:
            return recorded("no_route")
        if body["lora_name"] in self.adapters:
            return recorded("adapter_loaded_twice")
        if not Path(body["lora_path"]).is_dir():
            return recorded("no_adapter_folder")
        self.adapters[body["lora_name"]] = load(body["lora_path"])
        return recorded("load_lora_adapter")

    def on_v1_unload_lora_adapter(self, body):
        del self.adapters[body["lora_name"]]
        return recorded("unload_lora_adapter")


class Sglang(StandIn):
    def complete(self, body):
        if body.get("lora_path") not in (None, *self.adapters):
            return self.error(f"Got LoRA adapter that has never been loaded: {body['lora_path']}")
        if len(body["prompt"]) + body["max_tokens"] >= self.max_model_len:
            return self.error("Requested token count exceeds the model's maximum context length.")
        return self.sample(body, body.get("lora_path"))

    def error(self, message):
        return 400, {"object": "error", "message": message, "type": "BadRequestError", "code": 400}

    def on_model_info(self, body):
        return 200, {"model_path": str(self.path), "weight_version": self.label}

    def on_pause_generation(self, body):
        self.pause(body.get("mode", "abort"))
        return 200, {"status": "ok"}

    def on_update_weights_from_disk(self, body):
        if not Path(body["model_path"]).is_dir():
            return 400, {"success": False, "message": "Failed to get weights iterator."}
        self.model = self.cached = load(body["model_path"])
        self.label = body["weight_version"]
        return 200, {"success": True, "message": "Succeeded to update model weights."}

    def on_continue_generation(self, body):
        self.is_paused = False
        return 200, {"status": "ok"}

    def on_load_lora_adapter(self, body):
        if not self.lora:
            return 400, {"success": False, "error_message": "LoRA is not enabled."}
        self.adapters[body["lora_name"]] = load(body["lora_path"])
        return 200, {"success": True}

    def on_unload_lora_adapter(self, body):
        del self.adapters[body["lora_name"]]
        return 200, {"success": True}


@contextlib.contextmanager
def serving(stand_in, port=0):
    server = HttpServer(stand_in, handle_signals=False)
    sock = socket.create_server(("127.0.0.1", port))
    stand_in.base_url = f"http://127.0.0.1:{sock.getsockname()[1]}/v1"

    def serve():
        with sock:
            server.serve_on(sock)

    threading.Thread(target=serve, daemon=True).start()
    try:
        yield stand_in
    finally:
        # Not waited for: uvicorn takes a fifth of a second to notice.
        server.should_exit = server.force_exit = True
