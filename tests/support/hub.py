"""A stand-in for the hub, on loopback."""

import hashlib
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import tiny
from tests.support.editing import reconfigure, rewrite

NAME, FIRST, SECOND = "someone/tiny", "c0" * 20, "c1" * 20


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = self.server.branches.get(revision, revision)
        folder = self.server.folders.get(commit)
        status, code, data = 404, "EntryNotFound", b""
        if failure := self.server.failures.get(name) or self.server.failures.get("*"):
            status, code = failure, "GatedRepo" if failure == 401 else ""
        elif repository != NAME or folder is None:
            code = "RevisionNotFound" if repository == NAME else "RepoNotFound"
        elif (folder / name).exists():
            status, code, data = 200, "", (folder / name).read_bytes()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self):
        self.server.authorizations.add(self.headers["Authorization"])
        self.server.fetched.append(self.path.rpartition("/")[2])
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = shutil.copytree(tiny.checkpoint("llama"), root / FIRST)
        (self.folder / "generation_config.json").write_text('{"top_k": 20}')
        (self.folder / "tokenizer.json").write_text("the first")
        self.folders, self.branches = {FIRST: self.folder}, {"main": FIRST, "v1": FIRST}
        self.fetched, self.failures, self.authorizations = [], {}, set()

    def commit(self):
        """Changes every file on the main branch."""
        folder = self.folders[SECOND] = shutil.copytree(self.folder, self.folder.with_name(SECOND))
        self.branches["main"] = SECOND
        rewrite(folder, lambda old: {"lm_head.weight": -old["lm_head.weight"]})
        reconfigure(folder, rms_norm_eps=1e-5)
        (folder / "generation_config.json").write_text('{"top_k": 30}')
        (folder / "tokenizer.json").write_text("the second")
        return folder

    def vanish(self):
        self.shutdown()
        self.server_close()
