"""Caffe's messages. schema.binpb is what protoc makes of schemas/caffe.proto."""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

_FILES = descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_suffix(".binpb").read_bytes())
_MESSAGES = message_factory.GetMessages(_FILES.file)

BLOCKS = {name.removeprefix("caffe.") for name in _MESSAGES if name.endswith("_param")}
EXTENDED_BLOCKS = ("detection_output_param", "norm_param", "prior_box_param")  # Later detectors add fields to these.

V1_TYPES = (  # By the number of each V1 layer type, the type that replaced it.
    "a layer in the V0 form, or with no type",
    *("Accuracy", "BNLL", "Concat", "Convolution", "Data", "Dropout", "EuclideanLoss", "Flatten", "HDF5Data"),
    *("HDF5Output", "Im2col", "ImageData", "InfogainLoss", "InnerProduct", "LRN", "MultinomialLogisticLoss"),
    *("Pooling", "ReLU", "Sigmoid", "Softmax", "SoftmaxWithLoss", "Split", "TanH", "WindowData", "Eltwise", "Power"),
    *("SigmoidCrossEntropyLoss", "HingeLoss", "MemoryData", "ArgMax", "Threshold", "DummyData", "Slice", "MVN"),
    *("AbsVal", "Silence", "ContrastiveLoss", "Exp", "Deconvolution"),
)


def new_message(name: str) -> Any:
    return _MESSAGES[f"caffe.{name}"]()
