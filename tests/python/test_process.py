"""Living in someone else's process: threads, signals, closing, exiting, and other libraries."""

import ast
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from serving import DEADLINE_SECONDS, wait_until

import moebius
from moebius import SamplingParams

ENDLESS = SamplingParams(n=8, max_tokens=None)
PACKAGE = Path(moebius.__file__).parent


@pytest.fixture
def llm(start, tiny_config):
    with start(tiny_config, load_format="dummy", max_model_len=60000, kv_cache_tokens=2**17) as llm:
        yield llm


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS, check=False)


def run_script(model, script, before=""):
    start = f"moebius.LLM({str(model)!r}, device='cpu', load_format='dummy', kv_cache_tokens=2**17, switch_high=9)"
    done = run_python("-c", f"import os, sys, threading, time\n{before}\nimport moebius\nllm = {start}\n{script}")
    assert done.returncode == 0, done.stderr
    return done


def await_load(llm):
    wait_until(lambda: llm.status().running == ENDLESS.n)


def test_ctrl_c_cancels_and_leaves_the_llm_usable(llm):
    # That the other thread runs at all shows that the GIL is free.
    threading.Thread(target=lambda: (await_load(llm), os.kill(os.getpid(), signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate([1], ENDLESS)
    llm.sleep()  # which is refused while any request runs
    llm.wake()
    assert llm.status().generated_tokens < 60000
    assert len(llm.generate([1])[0].outputs[0].token_ids) == 16


def test_ctrl_c_withdraws_an_update_that_waits(llm, tiny_config):
    hidden = json.loads((tiny_config / "config.json").read_text())["hidden_size"]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(llm.generate, [1], ENDLESS)
        await_load(llm)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            llm.update_weights({"model.norm.weight": np.zeros(hidden, np.float32)})
        assert llm.generate([1])[0].outputs[0].weight_version == "default"  # it would wait behind an update
        assert llm.status().running == ENDLESS.n
        llm.close()


def test_ctrl_c_stops_the_loading(start, scripted_model, capfd):
    # A lease holds the loader up when it opens the config, and sends us the signal at that moment.
    with (scripted_model / "config.json").open() as config:
        fcntl.fcntl(config, fcntl.F_SETSIG, signal.SIGINT)
        fcntl.fcntl(config, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        threading.Timer(2, config.close).start()
        with pytest.raises(KeyboardInterrupt):
            start(scripted_model)
    assert "Switch policy" not in capfd.readouterr().err
    start(scripted_model).close()
    assert "Switch policy" in capfd.readouterr().err


def test_control_from_another_thread(llm):
    with ThreadPoolExecutor(1) as pool:
        generation = pool.submit(llm.generate, [1], ENDLESS)
        try:
            await_load(llm)
            llm.set_layout("ep")
            status = llm.status()
            assert (status.layout, status.pinned, status.switches, status.running) == ("ep", True, 1, ENDLESS.n)
            llm.set_layout("auto")
            assert not llm.status().pinned
            with pytest.raises(ValueError, match="'tp', 'ep' or 'auto'"):
                llm.set_layout("pp")
            with pytest.raises(RuntimeError, match="8 requests are running"):
                llm.sleep()
        finally:
            llm.close()
        with pytest.raises(RuntimeError, match="closed"):
            generation.result()
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate([1])


def test_the_threads_go_with_the_object(start, tiny_config):
    before = set(os.listdir("/proc/self/task"))
    llm = start(tiny_config, load_format="dummy")
    llm.generate([1])
    assert set(os.listdir("/proc/self/task")) - before
    del llm
    wait_until(lambda: set(os.listdir("/proc/self/task")) <= before)


def test_the_interpreter_exits_in_mid_generation(tiny_config):
    script = """
threading.Thread(target=llm.generate, args=[[1], moebius.SamplingParams(max_tokens=None)], daemon=True).start()
while llm.status().generated_tokens == 0:
    time.sleep(0.01)
"""
    run_script(tiny_config, script)


def test_a_forked_child_gets_an_error_and_exits(tiny_config):
    script = """
if os.fork() == 0:
    llm.generate([1])
print(os.waitstatus_to_exitcode(os.wait()[1]), len(llm.generate([1])))
"""
    done = run_script(tiny_config, script)
    assert done.stdout == "1 1\n" and "do not survive a fork" in done.stderr


def test_progress_goes_to_standard_error(tiny_config):
    done = run_script(tiny_config, "llm.generate([[1]] * 3); llm.generate([[1]] * 5, use_tqdm=False)")
    assert done.stdout == "" and "100% of 3 samples" in done.stderr and "5 samples" not in done.stderr


def test_it_shares_nothing_with_another_cpp_library(tiny_config):
    # As torch does, before this package or after it.
    load = "import ctypes; ctypes.CDLL('libstdc++.so.6', ctypes.RTLD_GLOBAL)"
    script = f"""
{load}
try:
    llm.generate([1], moebius.SamplingParams(top_p=2))
except ValueError:
    llm.generate([1])
    print(*{{line.split()[-1] for line in open("/proc/self/maps") if "moebius_lib" in line}})
"""
    for before in (load, ""):
        libraries = [Path(word) for word in run_script(tiny_config, script, before).stdout.split()]
        assert {library.parent for library in libraries} == {PACKAGE.resolve() / "lib"}
        assert "moebius_libstdc++.so.6" in {library.name for library in libraries}


def test_the_command(scripted_model):
    assert run_python("-m", "moebius", "--version").stdout.startswith(f"moebius {moebius.__version__} (")
    assert run_python("-m", "moebius", "serve").returncode == 2
    done = run_python(
        "-m", "moebius", "generate", scripted_model, "--prompt", "1", "--device", "cpu", "--temperature", 0
    )
    assert done.stdout.strip() == "abcd", done.stderr


def test_the_command_is_a_binary_that_needs_only_the_package():
    binary = PACKAGE / "bin/moebius"
    version = subprocess.run([binary, "--version"], env={}, capture_output=True, text=True, check=True).stdout
    assert version.startswith(f"moebius {moebius.__version__} (")
    listing = subprocess.run(["ldd", binary], capture_output=True, text=True, check=True).stdout
    libraries = [Path(line.split()[2]).resolve() for line in listing.splitlines() if "libstdc++" in line]
    assert libraries == [PACKAGE.resolve() / "lib/moebius_libstdc++.so.6"]


def test_the_stub_has_the_modules_names():
    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    def declared(body):
        nodes = {
            getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "_"): node for node in body
        }
        return {name: node for name, node in nodes.items() if not name.startswith("_")}

    assert (PACKAGE / "py.typed").exists()
    stub = declared(ast.parse((PACKAGE / "_core.pyi").read_text()).body)
    assert set(stub) == public(moebius._core)
    for name, node in stub.items():
        if isinstance(node, ast.ClassDef):
            assert set(declared(node.body)) == public(getattr(moebius._core, name))
