"""bundle.py MODULE COMMAND TOOLCHAIN FOLDER copies both into FOLDER, with the toolchain's libraries that they need.

A process may hold another libstdc++ already, older than ours, and torch makes its symbols global. So it is not enough
to rename the copies: every symbol that they define is renamed too, and neither side can bind to the other's.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PREFIX = "moebius_"


def run(*command: object) -> str:
    environment = os.environ | {"LD_LIBRARY_PATH": "", "LD_PRELOAD": ""}
    return subprocess.run([*map(str, command)], env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def find_libraries(binary: Path, toolchain: Path) -> dict[str, Path]:
    """All others belong to glibc."""
    found = re.findall(r"(\S+) => (.+) \(0x", run("ldd", binary))
    return {name: Path(path) for name, path in found if Path(path).resolve().is_relative_to(toolchain.resolve())}


def main(module: Path, command: Path, toolchain: Path, folder: Path) -> None:
    patchelf = toolchain / "bin/patchelf"
    nm, strip = (toolchain / f"bin/x86_64-conda-linux-gnu-{tool}" for tool in ("nm", "strip"))
    libraries = find_libraries(module, toolchain) | find_libraries(command, toolchain)
    listing = run(nm, "--dynamic", "--defined-only", "--without-symbol-versions", *libraries.values())
    symbols = set(re.findall(r"^[0-9a-f]{16} [^A] (\S+)$", listing, re.MULTILINE))  # an A is a version's name

    shutil.rmtree(folder / "lib", ignore_errors=True)
    (folder / "lib").mkdir(parents=True)
    (folder / "bin").mkdir(exist_ok=True)
    copies = {folder / module.name: module, folder / "bin" / command.name: command}
    copies |= {folder / "lib" / (PREFIX + name): libraries[name] for name in libraries}
    needed = [word for name in libraries for word in ("--replace-needed", name, PREFIX + name)]
    with tempfile.NamedTemporaryFile("w") as renamings:
        renamings.writelines(f"{symbol} {PREFIX}{symbol}\n" for symbol in sorted(symbols))
        renamings.flush()
        for copy, original in copies.items():
            run(strip, "-o", copy, original)
            run(patchelf, "--rename-dynamic-symbols", renamings.name, copy)
            soname = [] if original == command else ["--set-soname", copy.name]
            run(patchelf, *soname, *needed, copy)
            run(
                patchelf,
                "--force-rpath",
                "--set-rpath",
                f"$ORIGIN/{os.path.relpath(folder / 'lib', copy.parent)}",
                copy,
            )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
