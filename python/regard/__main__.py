"""The `regard` command, which is a native program inside the package."""

import os
import signal
import sys
from pathlib import Path

from regard import _native


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(Path(_native.__file__).parent / "bin/regard", ["regard", *sys.argv[1:]])


if __name__ == "__main__":
    main()
