"""`python -m gpuquota` runs the command that was installed with this module, whatever PATH says."""

import os
import signal
import sys
from importlib import metadata


def find_command() -> str:
    for distribution in metadata.distributions(name="gpuquota"):
        for file in distribution.files or []:
            if file.parts[-2:] == ("bin", "gpuquota"):
                # The second is for pip's --target, which records the path in a temporary layout.
                for path in file.locate(), distribution.locate_file("bin/gpuquota"):
                    if os.access(str(path), os.X_OK):
                        return str(path)
    sys.exit("gpuquota: the command was not installed with this module; install the wheel with pip")


if __name__ == "__main__":
    command = find_command()
    # Python ignores these, and the job would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(command, [command, *sys.argv[1:]])
