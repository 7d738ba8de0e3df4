"""Runs the server as several processes, under MPICH's launcher or Open MPI's."""

import contextlib
import os
import shutil
import signal
from collections.abc import Sequence
from pathlib import Path

from serving import Server

PREFIXES = Path(__file__).parents[2] / ".env"  # which a package of the tests lacks
MPIEXEC = shutil.which("mpiexec.hydra", path=PREFIXES / "toolchain" / "bin") or shutil.which("mpiexec.hydra")
OPEN_MPI = shutil.which("mpirun", path=PREFIXES / "openmpi" / "bin")
# With these and an NCCL_HOSTID for each process, NCCL runs several ranks on one card.
ONE_CARD = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def launch_line(commands: Sequence[Sequence[object]]) -> list[str]:
    """One process for each command."""
    line: list[object] = [MPIEXEC, "-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1"]
    for index, command in enumerate(commands):
        line += [*([":"] if index else []), "-n", 1, "-env", "NCCL_HOSTID", f"host{index}", *command]
    return [*map(str, line)]


def open_mpi_line(count: int, *arguments: object) -> list[str]:
    library = Path(str(OPEN_MPI)).parents[1] / "lib" / "libmpi.so.40"
    anywhere = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--with-ft", "ulfm"]
    return [*map(str, [OPEN_MPI, *anywhere, "-x", f"MOEBIUS_MPI_LIBRARY={library}", "-n", count, *arguments])]


def descendants(pid: int) -> list[int]:
    children = [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    return [*children, *(grandchild for child in children for grandchild in descendants(child))]


def state_of(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()


def parent_of(pid: int) -> int:
    return int(state_of(pid)[1])


def has_ended(pid: int) -> bool:
    try:
        return state_of(pid)[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


class Processes(Server):
    """A Server of so many processes. `pids` has their ids in order, once it is ready."""

    def __init__(self, count: int, *arguments: object, calibrated: bool = False) -> None:
        super().__init__(*arguments, env=ONE_CARD, calibrated=calibrated)
        self.count = count
        self.pids: list[int] = []
        self.run_each([self.command] * count)

    def run_each(self, commands: Sequence[Sequence[object]]) -> None:
        self.command = launch_line(commands)

    def start(self) -> None:
        super().start()
        ranks = {}  # a worker comes after its keeper
        for pid in descendants(self.process.pid):
            for variable in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                if variable.startswith(b"PMI_RANK="):
                    ranks[int(variable.removeprefix(b"PMI_RANK="))] = pid
        self.pids = [ranks[rank] for rank in range(self.count)]

    def stop(self, how: int = signal.SIGTERM) -> int:
        try:
            return super().stop(how)
        finally:
            for pid in self.pids:
                with contextlib.suppress(ProcessLookupError):
                    if not has_ended(pid):
                        os.kill(pid, signal.SIGKILL)
