"""The ways in which onnxruntime.quantization turns a float model's file into a quantised one."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from ..networks.inputs import Feeds
from ..peers.ort import PROVIDERS


class _Calibration:
    def __init__(self, samples: Iterable[Feeds]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> Feeds | None:
        return next(self._samples, None)


def qdq(source: Path, target: Path, samples: Iterable[Feeds]) -> None:
    """Float operators between QuantizeLinear and DequantizeLinear, on int8 activations: the tool's default."""
    _static(source, target, samples, QuantFormat.QDQ, QuantType.QInt8)


def qoperator(source: Path, target: Path, samples: Iterable[Feeds]) -> None:
    """QLinearConv and its kin, on uint8 activations, for which onnxruntime has its fastest x86 kernels."""
    _static(source, target, samples, QuantFormat.QOperator, QuantType.QUInt8)


def dynamic(source: Path, target: Path) -> None:
    """int8 weights, and activations whose scales are found at run time."""
    with TemporaryDirectory() as folder:
        quantization.quantize_dynamic(_prepared(source, Path(folder)), target)


def four_bits(source: Path, target: Path) -> None:
    """Matrices and embeddings in blocks of 32, each with a scale and a zero point. Activations stay float."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer  # It alone needs onnx-ir.

    quantiser = MatMulNBitsQuantizer(str(source), bits=4, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def _static(source: Path, target: Path, samples: Iterable[Feeds], form: QuantFormat, activations: QuantType) -> None:
    with TemporaryDirectory() as folder:
        prepared = _prepared(source, Path(folder))
        quantization.quantize_static(
            prepared, target, _Calibration(samples), form, per_channel=True, activation_type=activations
        )


def _prepared(source: Path, folder: Path) -> Path:
    """With batch norms and constants folded, as the tool advises. ONNX's own shape inference serves these models.

    Some releases of `quant_pre_process` drop what they have folded unless they infer shapes symbolically too.
    """
    options, folded = onnxruntime.SessionOptions(), folder / "folded.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded)
    onnxruntime.InferenceSession(source, options, providers=PROVIDERS)
    quantization.quant_pre_process(folded, folder / source.name, skip_optimization=True, skip_symbolic_shape=True)
    return folder / source.name
