"""A server that plans requests as the real one does, and says what a test tells it to."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from kvevict_server.listing import describe
from vllm_kvevict import policies
from vllm_kvevict.errors import SettingError
from vllm_kvevict.planning.inputs import Limits, Prompt
from vllm_kvevict.planning.plan import SlotSizes
from vllm_kvevict.planning.planner import plan_request
from vllm_kvevict.planning.settings import read_request, read_server

LIMITS = Limits(pool_tokens=1 << 20, sizes=SlotSizes(), max_window=128, uneven=True)
PROMPT = Prompt(num_tokens=300, max_output_tokens=8)


def plan(config, fields):
    return plan_request(read_request(fields), read_server(config), LIMITS, PROMPT)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        """Keeps the tests' output clean."""

    def send(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(raw := json.dumps(body).encode())))
        self.end_headers()
        self.wfile.write(raw)

    def do_GET(self):
        self.server.keys.add(self.headers["Authorization"])
        if self.path.endswith("/v1/models"):
            return self.send({"data": [{"id": "m"}]})
        config = dict(self.server.config)
        limits = vars(LIMITS) | {"max_model_len": 4096, "sizes": None}
        limits["max_capacity"] = config.pop("max_capacity", None)
        defaults = {"kv_policy": "snapkv", "kv_protect": 0.1, "kv_prefill": "auto"}
        defaults |= {f"kv_{name}": value for name, value in config.items()}
        listed = list(map(describe, policies.registry().values()))
        about = {"model": "my models/m", "dtype": "float32", "policies": listed}
        self.send(about | {"defaults": defaults, "limits": limits})

    def do_POST(self):
        self.server.keys.add(self.headers["Authorization"])
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/detokenize":
            return self.send({"prompt": "a b c"})
        if self.path == "/tokenize":
            return self.send({"tokens": [1, 2, 3]})
        try:
            planned = plan(self.server.config, body["vllm_xargs"])
        except SettingError as error:
            return self.send({"error": {"message": str(error)}}, 400)
        capacity = planned and planned.capacity
        said = {"text": "a"}
        if "messages" in body:
            said = self.server.reply(body["messages"][-1]["content"], capacity)
            if isinstance(said, int):
                return self.send({"error": {"message": "not now"}}, said)
        choice = {"finish_reason": said.pop("finish_reason", "stop")}
        response = {
            "choices": [choice | (said if "text" in said else {"message": said})],
            "usage": {"prompt_tokens": 300, "completion_tokens": 8, "total_tokens": 308},
        }
        if planned:
            kept = min(capacity, 307)
            block = {"policy": planned.policy, "kept_tokens": kept, "evicted_tokens": 307 - kept}
            response["kv_eviction"] = block
        if body.get("stream"):
            self.send_response(200)
            self.end_headers()
            choices = [choice | (said if "text" in said else {"delta": said})]
            chunks = ({"choices": choices}, response | {"choices": []})
            return self.wfile.writelines(f"data: {json.dumps(c)}\n\n".encode() for c in chunks)
        self.send(response)


class Server(ThreadingHTTPServer):
    # As vLLM's. With the default of 5, the kernel resets some of the connections that come at once.
    request_queue_size = 2048


@contextlib.contextmanager
def serving(reply, **config):
    """`reply(question, capacity)` gives a message, with any `finish_reason`, or an HTTP status."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.reply = reply
        server.config = config
        server.keys = set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
