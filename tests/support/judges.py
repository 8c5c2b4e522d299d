"""A judge on loopback, which speaks OpenAI's chat completions and keeps what it was sent."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Call(NamedTuple):
    path: str
    headers: dict
    body: dict

    @property
    def parts(self):
        content = self.body["messages"][-1]["content"]
        return content if isinstance(content, list) else [{"type": "text", "text": content}]

    @property
    def question(self):
        return json.loads(self.parts[0]["text"])

    @property
    def texts(self):
        return [reply[-1]["content"] for reply in self.question["replies"]]


def checksum(text):
    """A score that depends on the whole text and on nothing else."""
    return sum(text.encode(errors="replace")) % 101 / 100


def verdict(call, score=checksum):
    return {"reasons": [f"It says {text}" for text in call.texts], "scores": list(map(score, call.texts))}


class LoopbackJudge(ThreadingHTTPServer):
    """`answer(call)` gives a verdict, the text of an answer, or a status with its headers."""

    request_queue_size = 64

    def __init__(self, answer=verdict):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.calls, self.greetings, self.greeting_status = answer, [], [], 404
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.flags = {"judge_url": self.url, "judge_model": "grader"}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.greetings.append(Call(self.path, dict(self.headers), {}))
        self._send(self.server.greeting_status, {}, {})

    do_CONNECT = do_GET  # so that it can stand for a proxy that refuses

    def do_POST(self):
        call = Call(self.path, dict(self.headers), json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.calls.append(call)
        answer = self.server.answer(call)
        if isinstance(answer, tuple):
            return self._send(*answer, {"error": {"message": f"{call.path} {call.headers}"}})
        message = {"role": "assistant", "content": answer if isinstance(answer, str) else json.dumps(answer)}
        usage = {"prompt_tokens": 100 + 10 * len(call.texts), "completion_tokens": 7 * len(call.texts)}
        self._send(200, {}, {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})

    def _send(self, status, headers, body):
        body = json.dumps(body).encode()
        with suppress(ConnectionError):  # a run that stops gives up its other calls
            self.send_response(status)
            for name, value in (headers | {"Content-Type": "application/json", "Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
