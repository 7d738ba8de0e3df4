"""Runs the built binary, as a command or as a server, and talks to it, with the standard library alone."""

import http.client
import os
import re
import subprocess
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from server_process import DEADLINE_SECONDS as DEADLINE_SECONDS
from server_process import NO_KEYS, ServerProcess
from server_process import strict_json as strict_json
from server_process import wait_until as wait_until

BINARY = Path(os.environ.get("MOEBIUS_BINARY", Path(__file__).parents[2] / "build" / "moebius"))
FAULTY = BINARY.parent / "tests" / "faulty_moebius"  # of tests/support/faulty_moebius
SWITCH_HIGH = 256


def environment(extra: dict[str, str] | None = None) -> dict[str, str]:
    """Tests never reach the Hugging Face hub, nor take the developer's API keys."""
    return {**os.environ, "HF_HUB_OFFLINE": "1", **NO_KEYS, **(extra or {})}


def run(*arguments: object, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Runs `moebius ARGUMENTS` to its end."""
    command = [str(BINARY), *map(str, arguments)]
    return subprocess.run(
        command, env=environment(env), capture_output=True, text=True, timeout=DEADLINE_SECONDS, check=False
    )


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


class Server(ServerProcess):
    """`with Server(model, "--ranks", 2) as server:` runs `moebius serve` on a free port. Threads may share it."""

    log_lines_shown = 1000  # a sanitizer's report is long

    def __init__(self, *arguments: object, env: dict[str, str] | None = None, calibrated: bool = False) -> None:
        # What a calibration finds depends on the machine and the moment.
        threshold = [] if calibrated else ["--switch-high", str(SWITCH_HIGH)]
        super().__init__(BINARY, [*threshold, *arguments], environment(env), DEADLINE_SECONDS)

    def __exit__(self, kind: object, *rest: object) -> None:
        if kind is None:
            super().__exit__(kind, *rest)
        else:
            self.stop()
            print(self.log)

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
