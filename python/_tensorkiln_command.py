"""Starts the wheel's `kiln` command. It stands outside the package so that NumPy is not imported first."""

import os
import signal
import sys


def main() -> None:
    command = os.path.join(os.path.dirname(__file__), "tensorkiln", "native", "kiln")
    # Python ignores these, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(command, [os.path.basename(sys.argv[0]), *sys.argv[1:]])
