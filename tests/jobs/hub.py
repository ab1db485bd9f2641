"""Serves folders as the Hugging Face Hub serves repositories, with its headers and its errors."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROUTE = re.compile(r"/(api/)?(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.folders = {}
        self.gated = set()

    def push(self, repository, folder, *tags):
        """Makes the folder the newest commit, and returns its hash."""
        commit = hashlib.sha1(f"{repository} {len(self.folders)}".encode()).hexdigest()
        self.folders[commit] = Path(folder)
        self.revisions.setdefault(repository, {}).update(dict.fromkeys(["main", commit, *tags], commit))
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not route or route[2] not in self.server.revisions:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        is_api, repository, action, revision, name = route.groups()
        commit = self.server.revisions[repository].get(revision or "main")
        if not commit:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = {path.name: path.read_bytes() for path in self.server.folders[commit].iterdir()}
        if not is_api and repository in self.server.gated:
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if name and name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if not is_api:
            return self.answer(
                200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}, files[name]
            )
        body = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if action in ("tree", "paths-info"):
            body = [{"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in files]
        self.answer(200, {}, json.dumps(body).encode())

    do_HEAD = do_GET
    do_POST = do_GET

    def answer(self, status, headers, body=b"{}"):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
