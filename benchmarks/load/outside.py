"""Times any server with OpenAI's /v1/completions from outside: decodes, prefills and mixed streaming loads.

    python benchmarks/load/outside.py http://127.0.0.1:8000 moebius.json --name Moebius

The server must take token ids as prompts, and `ignore_eos`. If it needs a key, put it in SERVER_API_KEY.
side_by_side.py compares the reports.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from cases import Decode, Prefill, Streams, Target
from clients import DEFAULT_CLIENTS
from server_process import ServerError, wait_until

Case = Decode | Prefill | Streams
DECODES = "1x1024x128,4x1024x128,16x1024x96,64x1024x96,256x512x96,1024x128x64,1x32000x384"
PREFILLS = "1x128,1x1024,32x1024,1x32000"
STREAMS = "256x512x128@20,1024x128x128"


def case_list(make: Callable[..., Case], sizes: int, has_rate: bool = False) -> Callable[[str], list[Case]]:
    pattern = "x".join([r"([1-9]\d*)"] * sizes) + (r"(?:@(\d*\.?\d+))?" if has_rate else "")

    def parse(text: str) -> list[Case]:
        cases = []
        for item in filter(None, text.split(",")):
            if not (found := re.fullmatch(pattern, item)):
                raise argparse.ArgumentTypeError(f"{item!r} is not {sizes} positive numbers joined by x")
            rates = [float(rate) for rate in found.groups()[sizes:] if rate and float(rate)]
            cases.append(make(*map(int, found.groups()[:sizes]), *rates))
        return cases

    return parse


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="with or without /v1")
    parser.add_argument("report", type=Path, help="the JSON file to write, again after every case")
    parser.add_argument("--name", help="of the server in the report (default: the file's)")
    parser.add_argument("--model", help="default: the first that the server lists")
    with_schema = case_list(lambda requests, prompt, steps: Decode(requests, prompt, steps, with_schema=True), 3)
    for flag, kind, default, metavar in [
        ("--decode", case_list(Decode, 3), DECODES, "REQUESTSxPROMPTxSTEPS,..."),
        ("--schema", with_schema, "", "REQUESTSxPROMPTxSTEPS,..."),
        ("--prefill", case_list(Prefill, 2), PREFILLS, "REQUESTSxPROMPT,..."),
        ("--streams", case_list(Streams, 3, has_rate=True), STREAMS, "REQUESTSxPROMPTxREPLY[@RATE],..."),
    ]:
        parser.add_argument(flag, type=kind, default=default, metavar=metavar, help=f"default: {default or 'none'}")
    parser.add_argument("--warm-up", choices=["full", "brief", "none"], default="full", help="brief has short replies")
    parser.add_argument("--repeats", type=int, default=3, help="of every case, after the warm-up")
    parser.add_argument("--fields", type=json.loads, default={}, help="a JSON object to add to every request")
    parser.add_argument("--vocabulary", type=int, default=32000, help="prompts have random ids below this")
    parser.add_argument("--clients", type=int, default=DEFAULT_CLIENTS, help="processes")
    parser.add_argument("--wait", type=float, default=0, metavar="SECONDS", help="for a server that is starting")
    options = parser.parse_args()
    if min(options.repeats, options.vocabulary, options.clients) < 1:
        parser.error("--repeats, --vocabulary and --clients must be at least 1")
    if not isinstance(options.fields, dict):
        parser.error("--fields must be a JSON object")
    if not re.fullmatch(r"http://[^/@\s]+\S*", options.url):
        parser.error("the URL must be http://HOST[:PORT][/PATH]: with TLS, the client's own work would count")
    return options


def find_target(options: argparse.Namespace) -> tuple[Target, dict[str, Any]]:
    """Also returns what the server says of itself."""
    url = urlsplit(options.url)
    address, root = (url.hostname, url.port or 80), url.path.rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("SERVER_API_KEY")) else {}

    def get(path: str) -> Any:
        with contextlib.closing(http.client.HTTPConnection(*address, timeout=30)) as connection:
            connection.request("GET", root + path, headers=headers)
            response = connection.getresponse()
            if response.status != 200:
                raise ServerError(f"{path} answered {response.status}: {response.read(400)!r}")
            return json.load(response)

    def try_get(path: str) -> Any:
        with contextlib.suppress(ServerError, OSError, ValueError, http.client.HTTPException):
            return get(path)
        time.sleep(0.1)

    if options.wait:
        wait_until(lambda: try_get("/v1/models"), options.url, options.wait)
    model = options.model or get("/v1/models")["data"][0]["id"]
    version = (try_get("/version") or try_get("/server_info") or {}).get("version")  # vLLM's, and SGLang's
    lines = [f"{name}: {value}" for name, value in headers.items()]
    fields = {"model": model} | options.fields
    target = Target(address, root + "/v1/completions", url.netloc, lines, fields, options.vocabulary, options.clients)
    return target, {"name": options.name or options.report.stem, "version": version, "model": model}


def main() -> None:
    options = parse_options()
    try:
        target, report = find_target(options)
    except (ServerError, OSError, ValueError, LookupError, http.client.HTTPException) as error:
        sys.exit(f"error: no OpenAI-style server answers at {options.url}: {error}")
    rows: dict[str, list[float]] = {}
    failures: dict[str, str] = {}
    settings = {name: getattr(options, name) for name in ["warm_up", "fields", "vocabulary"]}
    report |= {"settings": settings, "seconds": rows, "failures": failures}
    cases = [*options.decode, *options.schema, *options.prefill, *options.streams]

    # Whole rounds, so that a slow minute of the machine does not fall on one case alone.
    for round_number in range(0 if options.warm_up != "none" else 1, options.repeats + 1):
        print(f"Round {round_number} of {options.repeats}" if round_number else "Warming up", flush=True)
        for case in (case for case in cases if str(case) not in failures):
            try:
                timed = case.time(target, briefly=round_number == 0 and options.warm_up == "brief")
                for name, seconds in timed.items() if round_number else []:
                    rows.setdefault(name, []).append(seconds)
                    print(
                        f"  {name}: {seconds * 1e3:.2f} ms, median {statistics.median(rows[name]) * 1e3:.2f}",
                        flush=True,
                    )
            except (ServerError, OSError, ValueError) as error:
                failures[str(case)] = str(error)
                print(f"  {case}: {error}", file=sys.stderr)
            options.report.write_text(json.dumps(report | {"busiest_client": target.busiest_client}, indent=2) + "\n")
    print(f"The busiest client process worked for {target.busiest_client:.0%} of a case.")
    if failures:
        sys.exit(f"error: {len(failures)} of {len(cases)} cases failed")


if __name__ == "__main__":
    main()
