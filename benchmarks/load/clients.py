"""Sends many requests to a server at set times, and notes when each byte of their replies came.

While the clock runs, a client only reads and keeps bytes. The requests are dealt to several processes, and each says
how busy it was, so a client that holds the server back shows.
"""

import bisect
import collections
import contextlib
import http.client
import io
import multiprocessing
import os
import re
import resource
import selectors
import socket
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from server_process import DEADLINE_SECONDS, ServerError

EVENT = b"\ndata: {"  # JSON has no bare newline, and HTTP's framing puts one before the first event
DEFAULT_CLIENTS = max(2, min(8, len(os.sched_getaffinity(0)) // 4))


class Call(NamedTuple):
    request: bytes  # which asks the server to close the connection
    delay: float = 0.0


@dataclass
class Reply:
    """Times count from the start of the run."""

    due: float
    data: bytearray = field(default_factory=bytearray)
    read_times: "array[float]" = field(default_factory=lambda: array("d"))
    read_ends: "array[int]" = field(default_factory=lambda: array("q"))

    def event_times(self) -> list[float]:
        ends = (found.end() for found in re.finditer(re.escape(EVENT), self.data))
        return [self.read_times[bisect.bisect_left(self.read_ends, end)] for end in ends]

    def body(self) -> bytes:
        response = http.client.HTTPResponse(cast(Any, SimpleNamespace(makefile=lambda _: io.BytesIO(self.data))))
        try:
            response.begin()
            body = response.read()
        except (http.client.HTTPException, ConnectionError) as error:
            raise ServerError(f"a reply was cut short: {error!r}") from error
        if response.status != 200:
            raise ServerError(f"the server answered {response.status}: {body[:400]!r}")
        return body


class Run(NamedTuple):
    replies: list[Reply]
    busy: float  # the largest share of the run for which a client's process was working


class Hold(NamedTuple):
    """For streams that never end: once every one has so many events, `then` is called, and the run stops."""

    events: int
    then: Callable[[], None]


class Stream:
    def __init__(self, address: tuple[Any, ...], family: int, call: Call) -> None:
        self.socket = socket.socket(family)
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.connect_ex(address)  # sending reports a failure
        self.unsent = memoryview(call.request)
        self.reply = Reply(call.delay)
        self.events = 0

    def read(self, start: float) -> bool:
        """Returns whether the connection is still open."""
        if data := self.socket.recv(1 << 16):
            self.reply.data += data
            self.reply.read_times.append(time.monotonic() - start)
            self.reply.read_ends.append(len(self.reply.data))
        return bool(data)

    def count_events(self) -> int:
        """After each read."""
        ends = self.reply.read_ends
        self.events += self.reply.data.count(EVENT, max(ends[-2] - len(EVENT) + 1, 0) if len(ends) > 1 else 0)
        return self.events


def serve_calls(parent: Connection, address: tuple[str, int], calls: Sequence[Call], held_events: int) -> Run:
    family, _, _, _, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    selector = selectors.DefaultSelector()
    selector.register(parent, selectors.EVENT_READ)
    waiting, unfinished = collections.deque(calls), len(calls)
    streams: list[Stream] = []
    long_enough: set[Stream] = set()
    parent.send(None)
    start, cpu_start = parent.recv(), time.process_time()
    while unfinished:
        while waiting and start + waiting[0].delay <= time.monotonic():
            streams.append(Stream(resolved, family, waiting.popleft()))
            selector.register(streams[-1].socket, selectors.EVENT_WRITE, streams[-1])
        ready = selector.select(start + waiting[0].delay - time.monotonic() if waiting else DEADLINE_SECONDS)
        if not ready and not waiting:
            raise ServerError(f"the server sent nothing for {DEADLINE_SECONDS} s")
        for key, _ in ready:
            stream = key.data
            if stream is None:
                parent.recv()
                unfinished = 0
                break
            if stream.unsent:
                stream.unsent = stream.unsent[stream.socket.send(stream.unsent) :]
                if not stream.unsent:
                    selector.modify(stream.socket, selectors.EVENT_READ, stream)
            elif not stream.read(start):
                if held_events:
                    raise ServerError(f"a stream ended early, with: {bytes(stream.reply.data[-400:])!r}")
                selector.unregister(stream.socket)
                stream.socket.close()
                unfinished -= 1
            elif held_events and stream not in long_enough and stream.count_events() >= held_events:
                long_enough.add(stream)
                if len(long_enough) == len(calls):
                    parent.send(None)
    run = Run([stream.reply for stream in streams], (time.process_time() - cpu_start) / (time.monotonic() - start))
    parent.send(None)
    parent.recv()  # hanging up or handing over now would disturb the other clients
    return run


def client_process(parent: Connection, others_ends: list[Connection], *work: Any) -> None:
    for inherited in others_ends:
        inherited.close()  # or it would never learn that its parent has gone
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with contextlib.suppress(EOFError, BrokenPipeError):
        try:
            parent.send(serve_calls(parent, *work))
        except (ServerError, OSError) as error:
            parent.send(error)


def hear_from(clients: list[Connection]) -> list[Any]:
    reports: dict[object, Any] = {}
    while pending := [client for client in clients if client not in reports]:
        for client in wait(pending):
            reports[client] = cast(Connection, client).recv()
            if isinstance(reports[client], Exception):
                raise reports[client]
    return [reports[client] for client in clients]


def run_calls(address: tuple[str, int], calls: Sequence[Call], clients: int, hold: Hold | None = None) -> Run:
    """The calls must be in the order of their delays, and the replies are in the same."""
    count = min(clients, len(calls))
    pipes: list[Connection] = []
    processes = []

    def next_phase(message: object = None) -> list[Any]:
        for pipe in pipes:
            pipe.send(message)
        return hear_from(pipes)

    try:
        for index in range(count):
            ours, theirs = multiprocessing.Pipe()
            pipes.append(ours)
            work = (theirs, pipes, address, calls[index::count], hold.events if hold else 0)
            processes.append(multiprocessing.Process(target=client_process, args=work))
            processes[-1].start()
            theirs.close()
        hear_from(pipes)
        next_phase(time.monotonic())
        if hold:
            hold.then()
            next_phase()
        runs: list[Run] = next_phase()
    finally:
        for process in processes:
            process.kill()
            process.join()
    return Run([runs[i % count].replies[i // count] for i in range(len(calls))], max(run.busy for run in runs))
