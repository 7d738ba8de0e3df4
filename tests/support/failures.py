"""What a server's clients should see when one of its processes fails."""

import contextlib
import re
from collections.abc import Callable

from parity import switching
from serving import Server, events, strict_json, wait_until

ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 30000, "ignore_eos": True}


def expect_errors(server: Server, fault: Callable[[], None], cause: str) -> None:
    """Brings about the fault in the midst of switching, with a whole reply and a streamed one under way."""
    with contextlib.ExitStack() as stack:
        whole, streamed = (
            stack.enter_context(server.send("POST", "/v1/completions", ENDLESS | {"stream": stream}))
            for stream in (False, True)
        )
        server.wait_for_layout(running=2)
        with switching(server, statuses=range(600)):
            wait_until(lambda: server.get("/layout")["switches"] > 4)
            fault()
            response = whole.getresponse()
            assert response.status == 500
            assert re.search(cause, strict_json(response.read())["error"]["message"])
        *_, last = events(streamed.getresponse())
        assert "error" in last
