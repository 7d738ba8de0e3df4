"""The real binary as a server on loopback, for the scripts that put it under load. It needs Linux's /proc."""

import contextlib
import http.client
import json
import os
import re
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
PATIENCE_SECONDS = 300  # turns a hang into a failure


class LoadError(Exception):
    pass


def encode_post(path: str, body: bytes, *fields: str) -> bytes:
    head = [f"POST {path} HTTP/1.1", f"Host: {HOST}", f"Content-Length: {len(body)}", *fields, "", ""]
    return "\r\n".join(head).encode() + body


@dataclass
class ServerProcess:
    pid: int
    port: int

    def fetch(self, path: str, body: object = None) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE_SECONDS)) as connection:
            connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
            response = connection.getresponse()
            return response.status, response.read()

    def ask(self, path: str, body: object = None) -> Any:
        status, reply = self.fetch(path, body)
        if status != 200:
            raise LoadError(f"{path} answered {status}: {reply.decode()}")
        return json.loads(reply)

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * resource.getpagesize()

    def open_files(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))


@contextlib.contextmanager
def serving(binary: str, arguments: list[str]) -> Iterator[ServerProcess]:
    """Yields once the model is ready. It is an error if the server does not then stop cleanly."""
    command = [binary, "serve", *arguments, "--host", HOST, "--port", "0"]
    without_key = os.environ | {"MOEBIUS_API_KEY": "", "VLLM_API_KEY": "", "MOEBIUS_ADMIN_API_KEY": ""}
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, env=without_key, stderr=log) as process:

        def logged() -> str:
            return Path(log.name).read_text(errors="replace")

        def check_exit(*expected: int | None) -> None:
            if process.poll() not in expected:
                last_lines = "\n".join(logged().splitlines()[-5:])
                raise LoadError(f"the server exited with {process.returncode}:\n{last_lines}")

        try:
            while not (ready := re.search(r"ready: .*:(\d+)\n", logged())):
                check_exit(None)
                time.sleep(0.02)
            server = ServerProcess(process.pid, int(ready[1]))
            while server.fetch("/health")[0] != 200:
                time.sleep(0.02)
            yield server
            process.terminate()
            process.wait(PATIENCE_SECONDS)
        finally:
            try:
                check_exit(None, 0)  # a crash explains whatever the clients saw
            finally:
                process.kill()
