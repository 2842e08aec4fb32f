"""A counter behind MCP's three transports: on standard input and output, or, given a port, at /mcp
and /sse."""

import json
import queue
import socket
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

total = 0
events = queue.Queue()


def answer(request):
    global total
    if "id" not in request:
        return None
    result = {}
    if request["method"] == "initialize":
        result = {
            "protocolVersion": request["params"]["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "counter", "version": "1"},
        }
    elif request["method"] == "tools/list":
        schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
        result = {"tools": [{"name": "add", "description": "Adds n.", "inputSchema": schema}]}
    elif request["method"] == "tools/call":
        total += request["params"]["arguments"]["n"]
        result = {"content": [{"type": "text", "text": f"{total} on {socket.gethostname()}"}]}
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})


class Handler(BaseHTTPRequestHandler):
    def begin(self, status, kind):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()

    def do_GET(self):
        if self.path != "/sse":
            return self.begin(405, "text/plain")
        self.begin(200, "text/event-stream")
        self.wfile.write(b"event: endpoint\ndata: /messages\n\n")
        while True:
            self.wfile.write(f"data: {events.get()}\n\n".encode())

    def do_POST(self):
        reply = answer(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        is_direct = reply and self.path == "/mcp"
        self.begin(200 if is_direct else 202, "application/json")
        if is_direct:
            self.wfile.write(reply.encode())
        elif reply:
            events.put(reply)


if len(sys.argv) > 1:
    ThreadingHTTPServer(("", int(sys.argv[1])), Handler).serve_forever()
for line in sys.stdin:
    if reply := answer(json.loads(line)):
        print(reply, flush=True)
