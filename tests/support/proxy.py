"""A reverse proxy on loopback, as operators put before a server, which can also misbehave as theirs do."""

import contextlib
import http.client
import http.server
import json
import threading
from collections.abc import Callable
from typing import Any, Self

from serving import Server, wait_until


class Visit(http.server.BaseHTTPRequestHandler):
    """One request. `route` is its path below the prefix, without the query."""

    server: "Proxy"

    def do_GET(self) -> None:
        proxy = self.server
        mount = next((mount for mount in proxy.mounts if f"{self.path.split('?')[0]}/".startswith(f"{mount}/")), None)
        if mount is None:
            self.send_error(404)
            return
        self.upstream = proxy.mounts[mount]
        self.target = "/" + self.path.removeprefix(mount).removeprefix("/")
        self.route = self.target.split("?")[0]
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        rule = proxy.rules.get(self.route, Visit.forward)
        proxy.visits.append(self)
        with contextlib.suppress(ConnectionError):  # the browser has hung up
            rule(self)

    def do_POST(self) -> None:
        self.do_GET()

    def log_message(self, *_: object) -> None:
        pass

    def ask_upstream(self) -> contextlib.closing[http.client.HTTPConnection]:
        dropped = {name.lower() for name in self.server.dropped_headers}
        headers = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
        return self.upstream.send(self.command, self.target, self.body or None, headers)

    def forward(self) -> None:
        with contextlib.ExitStack() as stack:
            try:
                response = stack.enter_context(self.ask_upstream()).getresponse()
            except ConnectionError:
                self.send_error(502)
                return
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() not in ("connection", "transfer-encoding"):
                    self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(http.client.IncompleteRead):
                while data := response.read1():
                    self.wfile.write(data)

    def lose_answer(self) -> None:
        with self.ask_upstream() as connection:
            connection.getresponse().read()
        self.send_error(504)

    def hang(self) -> None:
        """Until the browser hangs up."""
        self.rfile.read()


Rule = Callable[[Visit], None]


def answer(status: int, body: str = "<h1>Sorry</h1>", kind: str = "text/html", **headers: str) -> Rule:
    def rule(visit: Visit) -> None:
        visit.send_response_only(status)
        for name, value in {"Content-Type": kind, **headers}.items():
            visit.send_header(name, value)
        visit.end_headers()
        visit.wfile.write(body.encode())

    return rule


class Proxy(http.server.ThreadingHTTPServer):
    """Mounts a server under `prefix`. Dropping the header Host rewrites it to the server's own address."""

    def __init__(self, upstream: Server, prefix: str = "", dropped_headers: tuple[str, ...] = ()) -> None:
        super().__init__(("127.0.0.1", 0), Visit)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.mounts = {prefix: upstream}
        self.dropped_headers = dropped_headers
        self.rules: dict[str, Rule] = {}  # by route, in place of forwarding
        self.visits: list[Visit] = []

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def posted(self, route: str) -> list[Any]:
        return [json.loads(visit.body) for visit in self.visits if visit.route == route]

    def wait_for_polls(self, count: int = 3) -> None:
        """By then the page has drawn all but the last of them."""
        start = len(self.visits)
        wait_until(lambda: sum(visit.route == "/stats" for visit in self.visits[start:]) >= count, "the page to poll")
