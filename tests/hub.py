"""A Hub on loopback, whose branches can move. The real huggingface_hub downloads from it."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_API = re.compile(r"/api/models/([^/]+/[^/]+)/(revision|tree)/([^/]+)")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.downloads = {}, {}, []

    def push(self, name, folder, *refs):
        """Returns the commit, to which `refs`, or else main, now point."""
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        commit = digest(f"{name} {len(self.commits)}".encode())
        self.commits[name, commit] = files
        self.refs |= {(name, ref): commit for ref in refs or ["main"]}
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if not (found := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        name, action, revision, *file = map(unquote, found.groups())
        commit = self.server.refs.get((name, revision), revision)
        if (files := self.server.commits.get((name, commit))) is None:
            return self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        if file:
            if (data := files.get(file[0])) is None:
                return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound"})
            self.server.downloads.append((commit, file[0]))
            return self.reply(data, 200, {"X-Repo-Commit": commit, "ETag": f'"{digest(data)}"'})
        tree = [
            {"type": "file", "path": path, "size": len(data), "oid": digest(data)}
            for path, data in files.items()
        ]
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        return self.reply(json.dumps(tree if action == "tree" else info).encode())

    do_HEAD = do_GET

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(monkeypatch, cache):
    from huggingface_hub import constants

    with Hub() as hub:
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
