"""NNCOMPILER_DEBUG prints what every stage gives."""

import re

import nncompiler
from tests.commands.open_models import decoder
from tests.commands.samples import DIGITS
from tests.compiled import compile_model, manifest


def test_every_stage_prints_down_to_the_kernels(tmp_path, monkeypatch, capsys):
    nncompiler.compile(DIGITS, tmp_path / "quiet", target="cpu-avx2", batch=4)
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("NNCOMPILER_DEBUG", "1")
    nncompiler.compile(DIGITS, tmp_path / "loud", target="cpu-avx2", batch=4)
    assert manifest(tmp_path / "loud") == manifest(tmp_path / "quiet")

    _, *parts = re.split(r"(?m)^# after (\w+)\n", capsys.readouterr().err)
    dumps = dict(zip(parts[::2], parts[1::2], strict=True))
    shown = {
        "open_model": "input 'x': float32",
        "merge_layers": "= Conv(",
        "fuse_max_pool": "return 'logits'",
        "form_groups": "in order (0, 2, 3, 1)",
        "choose_algorithms": "in fp32 by {'algorithm': ",
        "lower": "from contraction/gemm_vector",
        "print_bodies": "bytes of local memory",
        "place_tensors": "at weights0+0, input0+0, arena0+0",
        "form_chains": "launches in turn",
        "print_kernels": "kernel void KERNEL_NAME(",
        "write_bundle": "k000_chain_reset",
    }
    assert [name for name in dumps if name in shown] == list(shown)
    assert [name for name, text in shown.items() if text not in dumps[name]] == []


def test_ranges_and_state_are_printed(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NNCOMPILER_DEBUG", "1")
    dim = {"seq": range(1, 5), "past": range(9)}
    compile_model(decoder(1), tmp_path, target="cpu-avx2", dim=dim, state={"present.*": "past.*"})
    dump = capsys.readouterr().err
    shown = "past in 0..8", "int64[batch, seq + past] = Input('mask')", "'present.0.key' feeds 'past.0.key'"
    assert [text for text in (*shown, "# after write_bundle") if text not in dump] == []
