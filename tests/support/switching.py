"""Has something reach a server in the middle of a rolling switch."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from serving import Server, wait_until

LONG_REPLY = {"prompt": [1, 2, 3], "max_tokens": 400, "ignore_eos": True, "return_layout": True}


@contextlib.contextmanager
def switching_to_and_fro(server: Server) -> Iterator[None]:
    done = threading.Event()

    def flip() -> None:
        for layout in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(["ep", "tp"])):
            server.post("/layout", {"layout": layout})

    with ThreadPoolExecutor(1) as pool:
        flipping = pool.submit(flip)
        try:
            yield
        finally:
            done.set()
        flipping.result()


def interrupt_a_switch(server: Server, prepare: Callable[[], object], interrupt: Callable[[], object]) -> None:
    """`interrupt` must abort the open requests. A switch takes only a few steps, so both calls are repeated until the
    last token before that abort has been made in one."""

    def hits() -> bool:
        prepare()
        with contextlib.closing(server.stream("/v1/completions", LONG_REPLY)) as stream:
            chunks = [next(stream)]
            with switching_to_and_fro(server):
                time.sleep(0.01)  # or it might always come before the first
                interrupt()
            choices = [chunk["choices"][0] for chunk in [*chunks, *stream]]
        layouts = [layout for choice in choices for layout in choice["layouts"]]
        return (choices[-1]["finish_reason"], layouts[-1]) == ("abort", "switching")

    wait_until(hits, "a call to arrive in a switch")
