"""The real binary as a server on loopback, for the scripts that put it under load and for the end-to-end tests."""

import contextlib
import http.client
import json
import math
import os
import re
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

HOST = "127.0.0.1"
DEADLINE_SECONDS = 300  # turns a hang into a failure; nothing should come near it
NO_KEYS = dict.fromkeys(["MOEBIUS_API_KEY", "VLLM_API_KEY", "MOEBIUS_ADMIN_API_KEY"], "")
# A model's generation_config.json may turn these on. vLLM and SGLang take the same values.
PLAIN_SAMPLING: dict[str, Any] = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}

Self = TypeVar("Self", bound="ServerProcess")  # Python 3.10 has no typing.Self


class ServerError(Exception):
    """The server did not do what it should."""


def wait_until(condition: Callable[[], Any], what: str = "the condition", seconds: float = DEADLINE_SECONDS) -> Any:
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise ServerError(f"gave up waiting for {what}")
        time.sleep(0.01)
    return value


def strict_json(data: bytes) -> Any:
    """Unlike json.loads, refuses NaN, infinities and invalid UTF-8."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    return json.loads(data.decode("utf-8"), parse_constant=refuse)


def encode_post(path: str, body: bytes, *fields: str, host: str = HOST) -> bytes:
    head = [f"POST {path} HTTP/1.1", f"Host: {host}", f"Content-Length: {len(body)}", *fields, "", ""]
    return "\r\n".join(head).encode() + body


class ServerProcess:
    """Runs `BINARY serve ARGUMENTS` on a free port. `with` waits for the model, and afterwards for a clean exit."""

    log_lines_shown = 5  # in an error

    def __init__(
        self,
        binary: object,
        arguments: Sequence[object],
        env: dict[str, str] | None = None,
        load_seconds: float = math.inf,
    ) -> None:
        self.command = [str(binary), "serve", *map(str, arguments), "--port", "0"]
        self.env = os.environ | NO_KEYS if env is None else env
        self.load_seconds = load_seconds

    def __enter__(self: Self) -> Self:
        self.start()
        try:
            wait_until(self._ready, "/health", self.load_seconds)
        except BaseException:
            self.stop(signal.SIGKILL)
            raise
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # Also after an exception, since a crash explains whatever the clients saw.
        was_running = self.process.returncode is None
        if self.stop() != 0 and was_running:
            self._report_exit()

    def start(self) -> None:
        """Returns once the port is open, which is before the model is loaded."""
        self._folder = tempfile.TemporaryDirectory()
        self._log_path = Path(self._folder.name) / "log"
        self._final_log: str | None = None
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(self.command, env=self.env, stdout=log, stderr=subprocess.STDOUT)
        try:
            self.port = int(wait_until(self._logged_port, "the port", self.load_seconds)[1])
        except BaseException:
            self.stop(signal.SIGKILL)
            raise
        self.url = f"http://{HOST}:{self.port}"

    def stop(self, how: int = signal.SIGTERM) -> int:
        """Returns the exit status."""
        self.process.send_signal(how)
        try:
            return self.process.wait(DEADLINE_SECONDS)
        finally:
            self.process.kill()
            self._final_log = self.log
            self._folder.cleanup()

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace") if self._final_log is None else self._final_log

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(HOST, self.port, timeout=DEADLINE_SECONDS)

    def send(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> contextlib.closing[http.client.HTTPConnection]:
        """Sends a request (bytes as they are, anything else as JSON) and returns its connection, to use in `with`."""
        connection = self.connect()
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, path, data, {"Content-Type": "application/json", **(headers or {})})
        return contextlib.closing(connection)

    def exchange(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> tuple[http.client.HTTPResponse, bytes]:
        """Returns the response, for its status and headers, and its body."""
        with self.send(method, path, body, headers) as connection:
            response = connection.getresponse()
            return response, response.read()

    def request(self, method: str, path: str, body: object = None) -> tuple[int, Any]:
        """Returns the status and the JSON reply."""
        response, data = self.exchange(method, path, body)
        return response.status, strict_json(data)

    def get(self, path: str) -> Any:
        return self._succeed("GET", path)

    def post(self, path: str, body: object) -> Any:
        return self._succeed("POST", path, body)

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * resource.getpagesize()

    def open_files(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def _succeed(self, method: str, path: str, body: object = None) -> Any:
        status, reply = self.request(method, path, body)
        if status != 200:
            raise ServerError(f"{path} answered {status}: {reply}")
        return reply

    def _report_exit(self) -> NoReturn:
        last_lines = "\n".join(self.log.splitlines()[-self.log_lines_shown :])
        raise ServerError(f"the server exited with {self.process.returncode}:\n{last_lines}")

    def _check_alive(self) -> None:
        if self.process.poll() is not None:
            self._report_exit()

    def _logged_port(self) -> re.Match[str] | None:
        self._check_alive()
        return re.search(r"listening on https?://\S+:(\d+)\s", self.log)

    def _ready(self) -> bool:
        self._check_alive()
        with contextlib.suppress(ConnectionError):
            return self.request("GET", "/health")[0] == 200
        return False
