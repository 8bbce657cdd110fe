"""Compile bundles with all their forms, and see which one a runner takes."""

import re
import sys

import numpy as np

import nncompiler
from tests.onnx_models import assert_close, save
from tests.runner.harness import PIP_LIBRARIES, execute, small_expected, small_feeds, small_model

FEEDS = small_feeds(4)
RUN = """
import sys, numpy, nncompiler
model = nncompiler.load(sys.argv[1])
print("Form:", model.form)
numpy.save("0.npy", model(numpy.load("x.npy"), numpy.load("n.npy"))[0])
"""


def compiled(folder, target, model=None, **options):
    nncompiler.compile(save(model or small_model(), folder), folder / "bundle", target=target, **options)
    return folder / "bundle"


def take_form(driver, program, folder, bundle, **faults):
    """The form that runs `small_model` on a driver with faults, and the notes. With no `program`, in Python."""
    for name, value in FEEDS.items():
        np.save(folder / name, value)
    command, settings = (sys.executable, "-c", RUN, bundle), {"LD_PRELOAD": driver}
    if program:
        command = (program, "--bundle", bundle, "--output", ".", "x.npy", "n.npy")
        settings = {"NNCOMPILER_OPENCL": driver}
    settings["OCL_ICD_VENDORS"] = next(PIP_LIBRARIES.glob("libpocl*.so"))
    result = execute(*command, cwd=folder, **settings, **faults)
    assert result.returncode == 0, result.stderr
    assert_close(np.load(folder / "0.npy"), small_expected(FEEDS)["y"])
    return re.search("Form: (.*)", result.stdout)[1], result.stderr
