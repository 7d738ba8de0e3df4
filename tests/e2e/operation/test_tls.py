"""HTTPS, with real clients. tests/http has the deadline for a handshake, and the limits on connections under TLS."""

import http.client
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest
from serving import DEADLINE_SECONDS, Server, run

OPENSSL = Path(sys.prefix) / "bin" / "openssl"


def make_certificate(folder, name, *protection):
    files = folder / f"{name}.crt", folder / f"{name}.key"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [OPENSSL, *request.split(), *(protection or ["-noenc"]), "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, capture_output=True, check=True)
    return files


class TlsServer(Server):
    def __init__(self, certificate, *arguments):
        super().__init__(*arguments, "--ssl-certfile", certificate)
        self.certificate = certificate

    def trust(self):
        return ssl.create_default_context(cafile=self.certificate)

    def connect(self, context=None):
        context = context or self.trust()
        return http.client.HTTPSConnection("127.0.0.1", self.port, timeout=DEADLINE_SECONDS, context=context)


@pytest.fixture(scope="module")
def server(scripted_model, tmp_path_factory):
    certificate, key = make_certificate(tmp_path_factory.mktemp("tls"), "own")
    flags = ["--device", "cpu", "--kv-cache-tokens", 2**16, "--served-model-name", "m", "--ssl-keyfile", key]
    with TlsServer(certificate, scripted_model, *flags) as started:
        yield started


def test_the_openai_client_gets_whole_and_streamed_replies(server):
    assert f'ready: serving "m" on https://127.0.0.1:{server.port}' in server.log
    transport = httpx.Client(verify=server.trust(), trust_env=False)
    with openai.OpenAI(base_url=f"https://127.0.0.1:{server.port}/v1", api_key="-", http_client=transport) as client:
        assert client.completions.create(model="m", prompt="1", temperature=0).choices[0].text == "abcd"
        chunks = client.completions.create(model="m", prompt="x", temperature=0, max_tokens=50, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "x" * 50


def test_bodies_of_many_records_go_both_ways(server):
    assert server.post("/detokenize", {"tokens": [*b"x" * 200_000]})["prompt"] == "x" * 200_000


def test_a_stream_arrives_as_it_is_made_and_hanging_up_ends_it(server):
    stream = server.stream("/v1/completions", {"prompt": "x", "temperature": 0, "max_tokens": 30_000})
    assert next(stream)["choices"][0]["text"].startswith("x")
    server.wait_for_layout(running=1)
    stream.close()
    server.wait_until_idle()
    assert server.get("/stats") and "30000 generated" not in server.log


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_both_versions_keep_a_connection_alive(server, version):
    context = server.trust()
    context.minimum_version = context.maximum_version = version
    connection = server.connect(context)
    sockets = set()
    for _ in range(2):
        connection.request("GET", "/health")
        assert connection.getresponse().read() == b'{"status":"ok"}'
        sockets.add(connection.sock)
    connection.close()
    assert len(sockets) == 1


def test_clients_that_fail_to_shake_hands_harm_no_other(server):
    with pytest.raises(ConnectionError):
        plain = Server.connect(server)
        plain.request("GET", "/health")
        plain.getresponse()
    with pytest.raises(ssl.SSLCertVerificationError):
        server.connect(ssl.create_default_context()).connect()
    weak = server.trust()
    weak.maximum_version = ssl.TLSVersion.TLSv1_2
    weak.set_ciphers("ECDHE-ECDSA-AES128-SHA")
    with pytest.raises(ssl.SSLError, match="HANDSHAKE_FAILURE"):
        server.connect(weak).connect()
    assert server.get("/health")


def test_bad_files_are_named_before_the_model_is_looked_for(tmp_path):
    certificate, key = make_certificate(tmp_path, "one")
    other_key = make_certificate(tmp_path, "other")[1]
    locked = make_certificate(tmp_path, "locked", "-passout", "pass:word")
    for files, words in [
        ((key, key), "cannot read a certificate"),
        ((certificate, other_key), "must have the certificate's private key"),
        ((certificate, tmp_path / "none"), "No such file"),
        (locked, "without a password"),
        (("", key), "--ssl-certfile"),
    ]:
        result = run("serve", "no/such-model", "--port", 0, "--ssl-certfile", files[0], "--ssl-keyfile", files[1])
        assert result.returncode != 0 and words in result.stderr
