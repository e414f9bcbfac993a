"""A small JSON service on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(answer):
    """Yields its URL. `answer(path, body, headers)` returns JSON, bytes or an HTTP status."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = answer(self.path, json.loads(data) if data else None, self.headers)
            status, reply = (reply, b"") if type(reply) is int else (200, reply)
            with suppress(OSError):  # the caller may have given up
                self.send_response(status)
                self.end_headers()
                self.wfile.write(reply if type(reply) is bytes else json.dumps(reply).encode())

        do_GET = do_POST = respond

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def prometheus_reply(**by_instance):
    series = [{"metric": {"instance": n}, "value": [1.0, str(v)]} for n, v in by_instance.items()]
    return {"status": "success", "data": {"resultType": "vector", "result": series}}
