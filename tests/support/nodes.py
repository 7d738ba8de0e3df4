"""Runs commands as nodes that meet without a launcher."""

import contextlib
import signal
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from serving import BINARY, DEADLINE_SECONDS, Server, environment, wait_until


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def node_flags(count: int, rank: int, address: str) -> list[object]:
    return ["--nnodes", count, "--node-rank", rank, "--dist-init-addr", address]


class Node(contextlib.AbstractContextManager["Node"]):
    """A command that runs meanwhile. Leaving `with` kills it."""

    def __init__(self, *command: object, env: dict[str, str] | None = None) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log_path = Path(self._folder.name) / "log"
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen([*map(str, command)], env=environment(env), stdout=log, stderr=log)

    def __exit__(self, kind: object, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        if kind is not None:
            print(self.log)
        self._folder.cleanup()

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def wait(self) -> int:
        return self.process.wait(DEADLINE_SECONDS)

    def wait_for_log(self, text: str) -> None:
        wait_until(lambda: self.process.poll() is not None or text in self.log, f"the log to show {text}")
        assert text in self.log


class Nodes(Server):
    """A Server of so many nodes on loopback, of which the first starts last. `commands` may be changed before that."""

    def __init__(self, count: int, *arguments: object, env: dict[str, str] | None = None, address: str = "") -> None:
        super().__init__(*arguments, env=env)
        address = address or free_address()
        self.commands: list[Sequence[object]] = [
            [*self.command, *node_flags(count, rank, address)] for rank in range(count)
        ]
        self.followers: list[Node] = []
        self._stack = contextlib.ExitStack()

    def start(self) -> None:
        for rank, command in enumerate(self.commands[1:], 1):
            env = self.env | {"NCCL_HOSTID": f"host{rank}"}
            self.followers.append(self._stack.enter_context(Node(*command, env=env)))
        self.command = [*map(str, self.commands[0])]
        self.env = self.env | {"NCCL_HOSTID": "host0"}
        super().start()

    def stop(self, how: int = signal.SIGTERM) -> int:
        """Returns the leader's status, unless that is 0 and another's is not."""
        with self._stack:
            return super().stop(how) or max((node.wait() for node in self.followers), key=abs)


def run_on_two_nodes(*arguments: object) -> str:
    """Returns the leader's output, once both have ended well."""
    address = free_address()
    with Node(BINARY, *arguments, *node_flags(2, 1, address)) as follower:
        command = [*map(str, [BINARY, *arguments, *node_flags(2, 0, address)])]
        done = subprocess.run(
            command, env=environment(), capture_output=True, text=True, timeout=DEADLINE_SECONDS, check=False
        )
        assert done.returncode == 0 and follower.wait() == 0, done.stdout + done.stderr
    return done.stdout
