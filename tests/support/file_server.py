"""An HTTP file server on loopback that supports range requests and counts the bytes that it sends."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class FileServer(ThreadingHTTPServer):
    """`files` maps each path to its content, or to the `str` location that it redirects to."""

    def __init__(self, supports_ranges=True):
        super().__init__(("127.0.0.1", 0), _FileHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.supports_ranges = supports_ranges
        self.files, self.error_statuses, self.requested_paths, self.sent_sizes = {}, [], [], []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def add_file(self, path, content):
        self.files[path] = content
        return self.url + path

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requested_paths.append(path)
        content = server.files.get(path)
        if server.error_statuses or content is None:
            return self._send_response(server.error_statuses.pop(0) if server.error_statuses else 404, {})
        if isinstance(content, str):
            return self._send_response(302, {"Location": content})
        headers = {"ETag": f'"{len(content)}-{hashlib.md5(content[:: len(content) // 9973 + 1]).hexdigest()}"'}
        if not server.supports_ranges:
            return self._send_response(200, headers, content)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        headers["Content-Range"] = f"bytes {first}-{min(last, len(content) - 1)}/{len(content)}"
        self._send_response(206, headers, content[first : last + 1])

    def _send_response(self, status, headers, body=b""):
        self.server.sent_sizes.append(len(body))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
