"""Real clients, at their defaults, against the binary that MOEBIUS_BINARY names. They contact nothing else."""

import itertools
import os
import sys
import uuid

import pytest
from agent_model import PAGE_TOKENS, serving_agent
from server_process import HOST

# Before any client is imported. These turn off what they would upload or fetch, and nothing else.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "HF_HUB_OFFLINE": "1",
    "no_proxy": HOST,
}
for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_")) and "TRACING" not in name]:
    del os.environ[name]

KEY = "key-of-the-tests"
strays = []


def keep_to_loopback(event, arguments):
    """A newer client may call somewhere new. It is stopped, and its test fails even if it hides the error."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (HOST, HOST.encode()):
        strays.append(host)
        raise OSError(f"the tests may not contact {host}")


sys.addaudithook(keep_to_loopback)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with serving_agent(tmp_path_factory.mktemp("agent"), "--ranks", 2, "--api-key", KEY) as started:
        os.environ |= {
            "OPENAI_BASE_URL": f"{started.url}/v1",
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": started.url,
            "ANTHROPIC_API_KEY": KEY,
        }
        yield started


@pytest.fixture(autouse=True)
def only_our_server(server):
    yield
    assert not strays


class Errand:
    """A question that takes the model three turns: it calls `weather`, then `clock`, and then answers."""

    def __init__(self):
        self.question = f"{uuid.uuid4()}: what is the weather like, and what is the time? 6"
        self.calls = []

    def weather(self, city: str) -> str:
        """Tells the weather in a city."""
        self.calls.append(("weather", city))
        return "The sun shines on every roof and street of it. 2"

    def clock(self) -> str:
        """Tells the time."""
        self.calls.append(("clock",))
        return "It is twelve, or a few seconds later than that. 3"

    def run(self, name, arguments):
        return {"weather": self.weather, "clock": self.clock}[name](**arguments)

    @property
    def functions(self):
        city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
        return [
            {"name": "weather", "description": self.weather.__doc__, "parameters": city},
            {"name": "clock", "description": self.clock.__doc__, "parameters": {"type": "object", "properties": {}}},
        ]

    def check(self, usages):
        """`usages` has each turn's prompt tokens, and how many of them were cached."""
        assert self.calls == [("weather", "Zürich"), ("clock",)]
        assert len(usages) == 3
        assert usages[0][1] < usages[0][0] - 2 * PAGE_TOKENS
        for (earlier, _), (prompt, cached) in itertools.pairwise(usages):
            assert earlier // PAGE_TOKENS * PAGE_TOKENS <= cached < prompt


@pytest.fixture
def errand():
    return Errand()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param
