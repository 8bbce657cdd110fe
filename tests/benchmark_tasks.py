"""What the benchmark's tests run in other processes, each of which has to import this. So it imports little."""

import os
import subprocess
import sys
import time

TICKER = "import sys, time\nwhile True: open(sys.argv[1], 'a').write('.'); time.sleep(0.005)"


def tiny(nn, x):
    return nn.flatten(nn.conv("conv", x, 16, 8, padding=0))


def succeed(folder):
    (folder / "prepared").write_text("done")
    return (folder / "prepared").read_text


def refuse(folder):
    raise ValueError("no such layer\nand more")


def die(folder):
    return lambda: os._exit(7)


def hang(folder):
    time.sleep(1000)


def tick(ticks, finished, folder):
    """Keep a child busy until the file `finished` exists, and then until it has ticked again."""
    subprocess.Popen([sys.executable, "-S", "-c", TICKER, ticks])
    _until(finished.exists)
    before = ticks.read_text()
    _until(lambda: ticks.read_text() != before)
    return list


def watch(ticks, finished, folder):
    """Count the ticks during a measurement."""

    def measure():
        before = ticks.read_text()
        time.sleep(0.2)
        finished.touch()
        return len(ticks.read_text()) - len(before)

    _until(ticks.exists)
    return measure


def _until(condition):
    while not condition():
        time.sleep(0.01)
