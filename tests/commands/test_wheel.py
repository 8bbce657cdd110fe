"""The wheel works away from the checkout."""

import os
import site
import subprocess
import sys
import venv
import zipfile

import numpy as np

from tests.commands.samples import ROOT, classifier, floats
from tests.onnx_models import assert_close, run_onnxruntime, save


def test_an_installed_wheel_compiles_runs_and_profiles(tmp_path):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    data = [
        f"nncompiler/{path.relative_to(ROOT)}" for path in (ROOT / "templates").rglob("*.*") if path.suffix != ".pyc"
    ]
    data += [str(path.relative_to(ROOT)) for path in (ROOT / "nncompiler" / "targets").glob("*.json")]
    with zipfile.ZipFile(wheel) as archive:
        assert set(data) <= set(archive.namelist())

    # The dependencies are borrowed by path. That leaves out the link to the checkout that an editable install adds.
    venv.create(tmp_path / "env", symlinks=True)
    scripts, (packages,) = tmp_path / "env" / "bin", (tmp_path / "env").glob("lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", scripts / "python", "install", "--no-deps", "--no-index", wheel)
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    where = run(scripts / "python", "-c", "import nncompiler.templates as t, sys; print(t.ROOT, *sys.path, sep='\\n')")
    assert where.startswith(str(packages)) and str(ROOT) not in where.splitlines()

    model, x = classifier(), floats(1, 3, 6, 8)
    np.save(tmp_path / "x.npy", x)
    run(scripts / "nncompile", save(model, tmp_path), "-o", "bundle", "--target", "cpu-avx2")
    run(scripts / "nnrun", "bundle", "x.npy", "-o", "y.npz")
    run(scripts / "python", "-c", "import bundle, numpy; numpy.save('y.npy', bundle.Model()(numpy.load('x.npy')))")
    expected = run_onnxruntime(model, {"x": x})["y"]
    assert_close(np.load(tmp_path / "y.npy"), expected)
    with np.load(tmp_path / "y.npz") as saved:
        assert_close(saved["y"], expected)
    run(scripts / "nnprofile", "bundle", "--seconds", "0", "--no-startup", "--html", "page.html")
    assert "Roofline" in (tmp_path / "page.html").read_text(encoding="utf-8")
