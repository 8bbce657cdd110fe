"""What `fp16` rounds in a language model, and what becomes of one that it cannot hold."""

import numpy as np
import pytest

import nncompiler
from nncompiler.driver.options import Options
from nncompiler.driver.output import Output
from nncompiler.driver.stages import run
from tests.language.models import CONFIG, llama_tensors, write_folder, write_llama


def test_products_and_caches_get_halves_and_the_residual_stream_does_not(tmp_path):
    with Output(tmp_path / "bundle") as output:
        unit = run(write_llama(tmp_path / "model"), Options(target="nvidia-hopper"), output, until="form_groups")
    step, block = (schedule for schedule in unit.plans if schedule.graph.state)
    for schedule in step, block:
        graph, stored = schedule.graph, {node: x.buffer.type.dtype for node, x in schedule.storage.items()}
        assert set(schedule.precisions.values()) == {"fp16"}
        assert [stored[graph.outputs[name]] for name in graph.state] == [np.float16] * 4
        by_layer = {graph.layers_of([group.root])[0].split(".")[-1]: stored[group.root] for group in schedule.groups}
        assert [by_layer[name] for name in ("input_layernorm", "mlp")] == [np.float16] * 2
        assert [by_layer[name] for name in ("o_proj", "down_proj", "rotary")] == [np.float32] * 3


def test_a_rare_activation_that_overflows_is_an_error(tmp_path):
    config = CONFIG | {"num_hidden_layers": 2}  # The last computes only one row, which a GPU never rounds to halves.
    tensors = llama_tensors(config)
    for name in "gate", "up":
        tensors[f"model.layers.0.mlp.{name}_proj.weight"][:2, 7] = 30000, -30000
    nncompiler.compile(write_folder(tmp_path / "model", config, tensors), tmp_path / "bundle", context=16)
    with nncompiler.load(tmp_path / "bundle") as model, pytest.raises(nncompiler.RunnerError, match="overflow"):
        list(model.generate([1, 2, 3], max_tokens=4))
