"""The two jobs of tests/support/hosts.py that need a process of their own, with a single thread.

host_keeper.py keep INDEX ADDRESS FD   makes a host, and serves the Unix socket FD until that is closed
host_keeper.py enter PID COMMAND...    runs a command on the host that PID keeps
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

DEVICE = b"wire0"
MTU = 32000  # each packet costs a trip through Python
TUNSETIFF, SIOCSIFFLAGS, SIOCSIFADDR, SIOCSIFNETMASK, SIOCSIFMTU = 0x400454CA, 0x8914, 0x8916, 0x891C, 0x8922
IFF_UP, IFF_TUN, IFF_NO_PI = 0x1, 0x1, 0x1000


def leave_this_machine(index: int) -> None:
    """The first host has a user namespace, so that it needs no root, and the others are made from within that."""
    if index == 0:
        user, group = os.getuid(), os.getgid()
        os.unshare(os.CLONE_NEWUSER)
        for file, text in [("uid_map", f"0 {user} 1"), ("setgroups", "deny"), ("gid_map", f"0 {group} 1")]:
            Path("/proc/self", file).write_text(text)
    os.unshare(os.CLONE_NEWNET | os.CLONE_NEWUTS | os.CLONE_NEWNS)
    socket.sethostname(f"host-{index}")
    # MPI looks for interfaces in /sys, which shows those of whoever mounted it.
    if ctypes.CDLL(None, use_errno=True).mount(b"sysfs", b"/sys", b"sysfs", 0, None) != 0:
        raise OSError(ctypes.get_errno(), "cannot mount /sys")


def plug_in(address: str) -> int:
    """Returns the far end of the host's only link."""

    def request(device: bytes, value: bytes) -> bytes:
        return struct.pack("16s24s", device, value)

    def ipv4(text: str) -> bytes:
        return struct.pack("HH4s", socket.AF_INET, 0, socket.inet_aton(text))

    link = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(link, TUNSETIFF, request(DEVICE, struct.pack("H", IFF_TUN | IFF_NO_PI)))
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFADDR, request(DEVICE, ipv4(address)))
        fcntl.ioctl(control, SIOCSIFNETMASK, request(DEVICE, ipv4("255.255.255.0")))
        fcntl.ioctl(control, SIOCSIFMTU, request(DEVICE, struct.pack("i", MTU)))
        for device in (b"lo", DEVICE):
            fcntl.ioctl(control, SIOCSIFFLAGS, request(device, struct.pack("H", IFF_UP)))
    return link


def keep(index: str, address: str, descriptor: str) -> None:
    """Sends the link, or why there is none, and then a new socket of this host for each byte that comes."""
    with socket.socket(fileno=int(descriptor)) as tests:
        try:
            leave_this_machine(int(index))
            socket.send_fds(tests, [b"."], [plug_in(address)])
        except OSError as error:
            tests.sendall(str(error).encode())
            return
        while tests.recv(1):
            with socket.socket() as fresh:
                socket.send_fds(tests, [b"."], [fresh.fileno()])


def enter(pid: str, *command: str) -> None:
    folder = os.getcwd()
    for kind in ("user", "net", "uts", "mnt"):
        if not os.path.samefile(f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}"):
            os.setns(os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY))
    os.chdir(folder)
    os.execvp(command[0], command)


if __name__ == "__main__":
    (keep if sys.argv[1] == "keep" else enter)(*sys.argv[2:])
