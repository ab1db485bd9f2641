"""Serves folders as the Hugging Face Hub serves repositories, with its headers and its errors, and takes uploads."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROUTE = re.compile(r"/(api/)?(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?")
UPLOAD = re.compile(
    r"/api/repos/(?P<create>create)|/api/(?P<validate>validate-yaml)|/api/models/(?P<preupload>.+)/preupload/main"
    r"|/api/models/(?P<commit>.+)/commit/main|/(?P<batch>.+)\.git/info/lfs/objects/batch"
)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.folders = {}
        self.gated = set()
        self.token = "hf_" + "W1" * 17
        self.private = {}
        self.uploaded = {}
        """The files of each repository that was created through the API."""
        self.large_files = {}
        self.breaks_off = False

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
        if route and route[1] and route[2] in self.server.uploaded:
            siblings = [{"rfilename": name} for name in self.server.uploaded[route[2]]]
            body = {"id": route[2], "private": self.server.private[route[2]], "siblings": siblings}
            return self.answer(200, {}, json.dumps(body).encode())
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

    def do_POST(self):
        route = UPLOAD.fullmatch(self.path)
        if not route:
            return self.do_GET()
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers.get("Authorization") != f"Bearer {self.server.token}":
            return self.answer(401, {}, b'{"error": "Invalid username or password."}')
        step = next(name for name, found in route.groupdict().items() if found)
        status, answer = getattr(self, step)(body, route[step])
        self.answer(status, {}, json.dumps(answer).encode())

    def create(self, body, _):
        asked = json.loads(body)
        repository = f"{asked['organization']}/{asked['name']}"
        if repository in self.server.private:
            return 409, {"error": "You already created this model repo"}
        self.server.private[repository] = asked.get("private") or asked.get("visibility") == "private"
        self.server.uploaded[repository] = {}
        return 200, {"url": f"{self.server.url}/{repository}"}

    def validate(self, body, _):
        return 200, {}

    def preupload(self, body, _):
        files = json.loads(body)["files"]
        for file in files:
            file |= {"uploadMode": "lfs" if file["path"].endswith(".safetensors") else "regular", "shouldIgnore": False}
        return 200, {"files": files}

    def batch(self, body, _):
        objects = json.loads(body)["objects"]
        for each in objects:
            each["actions"] = {"upload": {"href": f"{self.server.url}/large/{each['oid']}"}}
        return 200, {"objects": objects}

    def commit(self, body, repository):
        files = self.server.uploaded[repository]
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        return 200, {"commitUrl": f"{self.server.url}/{repository}/commit/{'0' * 40}", "commitOid": "0" * 40}

    def do_PUT(self):
        size = int(self.headers["Content-Length"])
        if self.server.breaks_off:
            self.rfile.read(size // 2)
            return
        self.server.large_files[self.path.removeprefix("/large/")] = self.rfile.read(size)
        self.answer(200, {})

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
