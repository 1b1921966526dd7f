"""A scripted model server on loopback, for OpenAI's two protocols and Anthropic's."""

import json
import re
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class TextReply:
    """A reply with JSON data or raw text."""

    value: object
    cut_off: bool = False


@dataclass
class RawReply:
    """A response with this body, which is sent unchanged if it is bytes. None closes the connection."""

    body: object
    status: int = 200


@dataclass
class ToolCallReply:
    """A reply that calls a tool."""

    name: str
    arguments: object


@dataclass
class ErrorReply:
    """An HTTP error response."""

    status: int
    headers: dict = field(default_factory=dict)
    message: str = "scripted failure"


def _extract_texts(node):
    if isinstance(node, str):
        return [node]
    if isinstance(node, dict):
        return [text for key in ("content", "text", "output") for text in _extract_texts(node.get(key))]
    return [text for item in node for text in _extract_texts(item)] if isinstance(node, list) else []


class ReceivedRequest:
    """A received request, in a protocol-independent form."""

    def __init__(self, path, body, headers=None):
        self.headers = {name.lower(): value for name, value in (headers or {}).items()}
        self.path, self.body, self.received_at = path, body, time.monotonic()
        self.model = body["model"]
        parts = [body.get(key) for key in ("system", "instructions", "messages", "input")]
        self.turns = _extract_texts(parts)
        self.system, self.user = self.turns[:2]
        limit_names = ("max_tokens", "max_completion_tokens", "max_output_tokens")
        self.output_limit = next((body[name] for name in limit_names if name in body), None)
        self.text = "\n".join(self.turns)
        self.tools = [tool.get("function", tool)["name"] for tool in body.get("tools") or []]
        self.is_verifier = '{"verdicts"' in self.system
        self.findings = len(re.findall(r"(?m)^Finding \d+$", self.user))


def build_verdicts(request, verdict="confirmed", **extra):
    """Build a verifier's reply with the same verdict for each finding in `request`."""
    numbers = range(1, request.findings + 1)
    return {"verdicts": [{"finding": n, "verdict": verdict, "reason": "Traced.", **extra} for n in numbers]}


def make_reviewer_script(*findings, verdict="confirmed", **extra):
    """Create a script that reports each finding in the bundle with its path, and gives all one verdict."""

    def build_reply(request):
        if request.is_verifier:
            return build_verdicts(request, verdict, **extra)
        return {"findings": [f for f in findings if f"## {f['path']}\n" in request.user]}

    return build_reply


def _to_json_text(value):
    return value if isinstance(value, str) else json.dumps(value)


def _build_response_body(request, reply):
    is_cut_off = isinstance(reply, TextReply) and reply.cut_off
    if isinstance(reply, TextReply) and "answer" in request.tools and not isinstance(reply.value, str):
        reply = ToolCallReply("answer", reply.value)
    is_tool_call = isinstance(reply, ToolCallReply)
    input_tokens, output_tokens = len(request.text) // 4, request.output_limit if is_cut_off else 50
    common_fields = {
        "id": "scripted",
        "model": request.model,
        "usage": {"input_tokens": input_tokens, "output_tokens": output_tokens},
    }
    if "/messages" in request.path:
        block = {"type": "text", "text": "" if is_tool_call else _to_json_text(reply.value)}
        if is_tool_call:
            block = {"type": "tool_use", "id": "call_1", "name": reply.name, "input": reply.arguments}
        stop_reason = "max_tokens" if is_cut_off else "tool_use" if is_tool_call else "end_turn"
        return common_fields | {
            "type": "message",
            "role": "assistant",
            "content": [block],
            "stop_reason": stop_reason,
        }
    function = {"name": reply.name, "arguments": _to_json_text(reply.arguments)} if is_tool_call else None
    if "/responses" in request.path:
        content = [
            {
                "type": "output_text",
                "text": "" if is_tool_call else _to_json_text(reply.value),
                "annotations": [],
            }
        ]
        item = {"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": content}
        if is_tool_call:
            item = {"type": "function_call", "id": "f1", "call_id": "call_1", **function}
        state = {"status": "completed"}
        if is_cut_off:
            state = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return common_fields | state | {"object": "response", "created_at": 1, "output": [item]}
    message = {"role": "assistant", "content": None if is_tool_call else _to_json_text(reply.value)}
    if is_tool_call:
        message["tool_calls"] = [{"id": "call_1", "type": "function", "function": function}]
    stop_reason = "length" if is_cut_off else "tool_calls" if is_tool_call else "stop"
    usage = {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }
    choices = [{"index": 0, "message": message, "finish_reason": stop_reason}]
    return common_fields | {"object": "chat.completion", "created": 1, "choices": choices, "usage": usage}


class ModelServer:
    """`script(request)` returns JSON data, raw text, or one of the reply classes of this module."""

    def __init__(self, script=None, latency=0.0):
        self.script, self.latency = script or make_reviewer_script(), latency
        self.requests = []
        server = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def log_message(self, *_):
                pass

            def do_POST(self):
                request = ReceivedRequest(
                    self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers
                )
                server.requests.append(request)
                time.sleep(server.latency)
                reply = server.script(request)
                if isinstance(reply, ErrorReply):
                    status, headers, body = reply.status, reply.headers, {"error": {"message": reply.message}}
                elif isinstance(reply, RawReply):
                    status, headers, body = reply.status, {}, reply.body
                    if body is None:
                        self.close_connection = True
                        return
                else:
                    status, headers = 200, {}
                    body = _build_response_body(
                        request, reply if isinstance(reply, TextReply | ToolCallReply) else TextReply(reply)
                    )
                data = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(status)
                for name, value in {"Content-Type": "application/json", **headers}.items():
                    self.send_header(name, value)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

            def handle_error(self, request, client_address):
                if not isinstance(sys.exception(), ConnectionError):
                    super().handle_error(request, client_address)

        self._http = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    @property
    def environment(self):
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": "scripted",
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "scripted",
        }

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
