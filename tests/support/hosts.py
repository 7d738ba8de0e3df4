"""Several hosts on this machine, in network namespaces that reach only each other.

Every packet between them passes through a thread here, which delays it or drops it. That needs no program, and no
module of the kernel but the one for tunnels.
"""

import collections
import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from launching import has_ended

KEEPER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("host_keeper.py"))]
SUBNET = "10.77.0"


class Host:
    def __init__(self, earlier: list["Host"]) -> None:
        index = len(earlier)
        self.address = f"{SUBNET}.{index + 1}"
        self.is_cut_off = False
        self._lock = threading.Lock()
        self._channel, theirs = socket.socketpair()
        with theirs:
            command = [
                *(earlier[0].enter if earlier else []),
                *KEEPER,
                "keep",
                str(index),
                self.address,
                str(theirs.fileno()),
            ]
            self._keeper = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        refusal, links, *_ = socket.recv_fds(self._channel, 1000, 1)
        if not links:
            self._channel.close()
            assert self._keeper.wait() == 0
            pytest.skip(f"this machine permits no network namespaces with tunnels: {refusal.decode()}")
        self.link = links[0]
        self.enter: list[str] = [*KEEPER, "enter", str(self._keeper.pid)]  # a command follows

    def socket(self) -> socket.socket:
        with self._lock:
            self._channel.sendall(b".")
            return socket.socket(fileno=socket.recv_fds(self._channel, 1, 1)[1][0])

    def pids(self, program: str | None = None) -> list[int]:
        """Of what is running on it, all of which the tests have started."""
        namespace = os.readlink(f"/proc/{self._keeper.pid}/ns/net")
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                is_here = os.readlink(folder / "ns/net") == namespace
                if is_here and program in (None, (folder / "comm").read_text().strip()):
                    found.append(int(folder.name))
        return [pid for pid in found if pid != self._keeper.pid and not has_ended(pid)]

    def kill(self, program: str | None = None) -> None:
        for pid in self.pids(program):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._channel.close()
        self._keeper.wait()
        os.close(self.link)


def carry_packets(hosts: list[Host], delay_seconds: float, stop: threading.Event) -> None:
    by_link = {host.link: host for host in hosts}
    by_address = {socket.inet_aton(host.address): host for host in hosts}
    under_way: collections.deque[tuple[float, Host, bytes]] = collections.deque()
    while not stop.is_set():
        patience = max(under_way[0][0] - time.monotonic(), 0) if under_way else 0.05
        for link in select.select(list(by_link), [], [], patience)[0]:
            packet = os.read(link, 65536)
            target = by_address.get(packet[16:20]) if packet[0] >> 4 == 4 else None
            if target and not target.is_cut_off and not by_link[link].is_cut_off:
                under_way.append((time.monotonic() + delay_seconds, target, packet))
        while under_way and under_way[0][0] <= time.monotonic():
            _, target, packet = under_way.popleft()
            os.write(target.link, packet)


@contextlib.contextmanager
def connected_hosts(count: int, delay_seconds: float) -> Iterator[list[Host]]:
    """The delay is each way. Skips the test where hosts cannot be made."""
    with contextlib.ExitStack() as stack:
        hosts: list[Host] = []
        while len(hosts) < count:
            hosts.append(stack.enter_context(contextlib.closing(Host(hosts))))
        stop = threading.Event()
        carrier = threading.Thread(target=carry_packets, args=(hosts, delay_seconds, stop))
        carrier.start()
        stack.callback(carrier.join)
        stack.callback(stop.set)
        yield hosts
