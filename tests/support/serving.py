"""Runs the real binary as a server and talks to it, with the standard library alone."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, NoReturn, Self

BINARY = Path(os.environ.get("MOEBIUS_BINARY", Path(__file__).parents[2] / "build" / "moebius"))
FAULTY = BINARY.parent / "tests" / "faulty_moebius"  # of tests/support/faulty_moebius
DEADLINE_SECONDS = 300  # turns a hang into a failure; nothing should come near it
SWITCH_HIGH = 256


def environment(extra: dict[str, str] | None = None) -> dict[str, str]:
    """Tests never reach the Hugging Face hub, nor take the developer's API keys."""
    no_keys = dict.fromkeys(["MOEBIUS_API_KEY", "VLLM_API_KEY", "MOEBIUS_ADMIN_API_KEY"], "")
    return {**os.environ, "HF_HUB_OFFLINE": "1", **no_keys, **(extra or {})}


def run(*arguments: object, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Runs `moebius ARGUMENTS` to its end."""
    command = [str(BINARY), *map(str, arguments)]
    return subprocess.run(
        command, env=environment(env), capture_output=True, text=True, timeout=DEADLINE_SECONDS, check=False
    )


def wait_until(condition: Callable[[], Any], what: str = "the condition") -> Any:
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def strict_json(data: bytes) -> Any:
    """Unlike json.loads, refuses NaN, infinities and invalid UTF-8."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    return json.loads(data.decode("utf-8"), parse_constant=refuse)


def events(response: http.client.HTTPResponse) -> Iterator[Any]:
    """Yields a streamed reply's events, and fails unless it ends with [DONE]."""
    assert response.status == 200, response.read()
    for line in response:
        if line.strip() == b"data: [DONE]":
            response.read()
            return
        if line.strip():
            assert line.startswith(b"data: "), line
            yield strict_json(line.removeprefix(b"data: "))
    raise AssertionError("the stream ended without [DONE]")


class Server:
    """`with Server(model, "--ranks", 2) as server:` runs `moebius serve` on a free port. Threads may share it."""

    def __init__(self, *arguments: object, env: dict[str, str] | None = None, calibrated: bool = False) -> None:
        # What a calibration finds depends on the machine and the moment.
        threshold = [] if calibrated else ["--switch-high", str(SWITCH_HIGH)]
        self.command = [str(BINARY), "serve", *threshold, *map(str, arguments), "--port", "0"]
        self.env = environment(env)

    def __enter__(self) -> Self:
        self.start()
        try:
            wait_until(self._ready, "/health")
        except BaseException:
            self.stop(signal.SIGKILL)
            raise
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        running = self.process.returncode is None
        status = self.stop()
        if kind is not None:
            print(self.log)
        elif running:
            assert status == 0, f"the server exited with {status}:\n{self.log}"

    def start(self) -> None:
        """Returns once the port is open, which is before the model is loaded."""
        self._folder = tempfile.TemporaryDirectory()
        self._log_path = Path(self._folder.name) / "log"
        self._final_log: str | None = None
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(self.command, env=self.env, stdout=log, stderr=subprocess.STDOUT)
        self.port = int(wait_until(self._logged_port, "the port")[1])
        self.url = f"http://127.0.0.1:{self.port}"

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
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=DEADLINE_SECONDS)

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

    def stream(self, path: str, body: dict[str, Any]) -> Generator[Any, None, None]:
        """Yields the chunks of a streamed reply. Closing the generator hangs up."""
        with self.send("POST", path, {**body, "stream": True}) as connection:
            yield from events(connection.getresponse())

    def wait_for_layout(self, **expected: object) -> Any:
        """Waits until GET /layout shows these values, and returns it."""

        def matching() -> Any:
            status = self.get("/layout")
            return status if expected.items() <= status.items() else None

        return wait_until(matching, f"/layout to show {expected}")

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        """A request's line is written after its reply has been sent."""
        match: re.Match[str] = wait_until(lambda: re.search(pattern, self.log), f"the log to show {pattern}")
        return match

    def wait_until_idle(self) -> Any:
        return self.wait_for_layout(running=0, waiting=0, kv_pages_used=0)

    def _succeed(self, method: str, path: str, body: object = None) -> Any:
        status, reply = self.request(method, path, body)
        assert status == 200, (status, reply)
        return reply

    def _check_alive(self) -> None:
        assert self.process.poll() is None, f"the server exited with {self.process.returncode}:\n{self.log}"

    def _logged_port(self) -> re.Match[str] | None:
        self._check_alive()
        return re.search(r"listening on http://\S+:(\d+)\s", self.log)

    def _ready(self) -> bool:
        self._check_alive()
        with contextlib.suppress(ConnectionError):
            return self.request("GET", "/health")[0] == 200
        return False
