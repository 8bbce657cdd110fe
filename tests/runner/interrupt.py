"""python -m tests.runner.interrupt kill|fail MODEL OLD FOLDER [ir]

Compile MODEL over copies of the bundle OLD, named FOLDER/0, FOLDER/1 ... The compile into copy n is killed, or finds
the disk full, at its nth change to the file system. The last copy is that of the first compile to get through.
"""

import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import nncompiler

OPTIONS = {"batch": 1, "name": "renamed", "target": "generic"}


def compile_until(step, how, model, bundle, emit):
    """The exit status: 0 if the compile never reached `step`."""
    steps = itertools.count()

    def audit(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")) and next(steps) == step:
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(audit)
    try:
        nncompiler.compile(model, bundle, emit=emit, **OPTIONS)
    except nncompiler.CompileError as error:
        assert "No space left on device" in str(error)
    return int(next(steps) > step)


def main(how, model, old, folder, emit="bundle"):
    nncompiler.compile(model, Path(folder) / "fresh", emit=emit, **OPTIONS)
    for step in itertools.count():
        bundle = shutil.copytree(old, Path(folder) / str(step))
        if not os.fork():
            os._exit(compile_until(step, how, model, bundle, emit))
        if not os.wait()[1]:
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
