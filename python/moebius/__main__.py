"""Starts the `moebius` command, which is a binary in this package."""

import os
import signal
import sys
from importlib.resources import files
from typing import NoReturn


def main() -> NoReturn:
    # Python ignores these, and the binary would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    binary = str(files("moebius") / "bin" / "moebius")
    os.execv(binary, [binary, *sys.argv[1:]])


if __name__ == "__main__":
    main()
