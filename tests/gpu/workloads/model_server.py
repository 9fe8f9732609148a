"""An HTTP model server on 127.0.0.1, whose answers a client can check exactly.

Each layer is a dense matrix that rotates a vector, so an answer depends on every weight. A request is a JSON
list of WIDTH small integers. The answer is that list rotated left by the "rotation" that "load" gave.
"""
import http.server
import json
import socketserver
import threading

from protocol import serve

WIDTH = 8192
LAYER_BYTES = 2 * WIDTH * WIDTH


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        values = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(self.server.model.infer(values)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, *_):
        pass


class Model:
    def load(self, size, seed):
        import torch
        self.torch, self.layers = torch, []
        shifts = [1000 * seed + layer + 1 for layer in range(max(1, size // LAYER_BYTES))]
        rows = torch.arange(WIDTH).cuda()
        for shift in shifts:
            weights = rows.new_zeros((WIDTH, WIDTH), dtype=torch.float16)
            self.layers.append(weights.scatter_(1, ((rows + shift) % WIDTH)[:, None], 1.0))
        server = socketserver.TCPServer(("127.0.0.1", 0), Handler)
        server.model = self
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return {"port": server.server_address[1], "width": WIDTH, "rotation": sum(shifts) % WIDTH}

    def infer(self, values):
        vector = self.torch.tensor([values], dtype=self.torch.float16).cuda()
        for weights in self.layers:
            vector = self.torch.nn.functional.linear(vector, weights)
        return vector[0].tolist()


if __name__ == "__main__":
    serve(Model())
