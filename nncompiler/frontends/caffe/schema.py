"""The part of Caffe's protobuf schema that inference needs, built at run time from tables.

Defaults are not here but on the lowerings, which get only the fields that a file sets. A field is written
name:type=number, with a star after the type if it repeats. What comes from a fork other than SSD is numbered out
of the way, from 1000, so only a prototxt can give it. `foreign` is ours: `messages` puts it in place of a block that
is not here.
"""

import re
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# For each block of parameters: its field number in a layer and in a V1 layer, and its own fields.
BLOCKS: dict[str, tuple[int, int | None, str]] = {
    "argmax_param": (103, 23, "out_max_val:bool=1 top_k:uint32=2 axis:int32=3"),
    "batch_norm_param": (139, None, "use_global_stats:bool=1 moving_average_fraction:float=2 eps:float=3"),
    "bias_param": (141, None, "axis:int32=1 num_axes:int32=2 filler:Filler=3"),
    "clip_param": (148, None, "min:float=1 max:float=2"),
    "concat_param": (104, 9, "concat_dim:uint32=1 axis:int32=2"),
    "convolution_param": (
        106,
        10,
        """num_output:uint32=1 bias_term:bool=2 pad:uint32*=3 kernel_size:uint32*=4 group:uint32=5 stride:uint32*=6
        weight_filler:Filler=7 bias_filler:Filler=8 pad_h:uint32=9 pad_w:uint32=10 kernel_h:uint32=11 kernel_w:uint32=12
        stride_h:uint32=13 stride_w:uint32=14 engine:Engine=15 axis:int32=16 force_nd_im2col:bool=17
        dilation:uint32*=18""",
    ),
    "crop_param": (144, None, "axis:int32=1 offset:uint32*=2"),
    "detection_output_param": (
        204,
        None,
        """num_classes:uint32=1 share_location:bool=2 background_label_id:int32=3 nms_param:Suppression=4
        save_output_param:Saving=5 code_type:Coding=6 keep_top_k:int32=7 variance_encoded_in_target:bool=8
        confidence_threshold:float=9 visualize:bool=10 visualize_threshold:float=11 save_file:string=12
        clip:bool=1000""",
    ),
    "dropout_param": (108, 12, "dropout_ratio:float=1"),
    "dummy_data_param": (
        109,
        26,
        "data_filler:Filler*=1 num:uint32*=2 channels:uint32*=3 height:uint32*=4 width:uint32*=5 shape:Shape*=6",
    ),
    "eltwise_param": (110, 24, "operation:Combination=1 coeff:float*=2 stable_prod_grad:bool=3"),
    "elu_param": (140, None, "alpha:float=1"),
    "embed_param": (
        137,
        None,
        "num_output:uint32=1 input_dim:uint32=2 bias_term:bool=3 weight_filler:Filler=4 bias_filler:Filler=5",
    ),
    "exp_param": (111, 41, "base:float=1 scale:float=2 shift:float=3"),
    "flatten_param": (135, None, "axis:int32=1 end_axis:int32=2"),
    "inner_product_param": (
        117,
        17,
        """num_output:uint32=1 bias_term:bool=2 weight_filler:Filler=3 bias_filler:Filler=4 axis:int32=5
        transpose:bool=6""",
    ),
    "input_param": (143, None, "shape:Shape*=1"),
    "log_param": (134, None, "base:float=1 scale:float=2 shift:float=3"),
    "lrn_param": (
        118,
        18,
        "local_size:uint32=1 alpha:float=2 beta:float=3 norm_region:Region=4 k:float=5 engine:Engine=6",
    ),
    "memory_data_param": (119, 22, "batch_size:uint32=1 channels:uint32=2 height:uint32=3 width:uint32=4"),
    "mvn_param": (120, 34, "normalize_variance:bool=1 across_channels:bool=2 eps:float=3"),
    "norm_param": (206, None, "across_spatial:bool=1 scale_filler:Filler=2 channel_shared:bool=3 eps:float=4"),
    "parameter_param": (145, None, "shape:Shape=1"),
    "permute_param": (202, None, "order:uint32*=1"),
    "pooling_param": (
        121,
        19,
        """pool:Pool=1 kernel_size:uint32=2 stride:uint32=3 pad:uint32=4 kernel_h:uint32=5 kernel_w:uint32=6
        stride_h:uint32=7 stride_w:uint32=8 pad_h:uint32=9 pad_w:uint32=10 engine:Engine=11 global_pooling:bool=12
        round_mode:Rounding=13 ceil_mode:bool=1000""",
    ),
    "power_param": (122, 21, "power:float=1 scale:float=2 shift:float=3"),
    "prelu_param": (131, None, "filler:Filler=1 channel_shared:bool=2"),
    "prior_box_param": (
        203,
        None,
        """min_size:float*=1 max_size:float*=2 aspect_ratio:float*=3 flip:bool=4 clip:bool=5 variance:float*=6
        img_size:uint32=7 img_h:uint32=8 img_w:uint32=9 step:float=10 step_h:float=11 step_w:float=12
        offset:float=13""",
    ),
    "reduction_param": (136, None, "operation:Reduction=1 axis:int32=2 coeff:float=3"),
    "relu_param": (123, 30, "negative_slope:float=1 engine:Engine=2"),
    "reshape_param": (133, None, "shape:Shape=1 axis:int32=2 num_axes:int32=3"),
    "scale_param": (142, None, "axis:int32=1 num_axes:int32=2 filler:Filler=3 bias_term:bool=4 bias_filler:Filler=5"),
    "slice_param": (126, 31, "slice_dim:uint32=1 slice_point:uint32*=2 axis:int32=3"),
    "softmax_param": (125, 39, "engine:Engine=1 axis:int32=2"),
    "swish_param": (147, None, "beta:float=1"),
    "threshold_param": (128, 25, "threshold:float=1"),
    "tile_param": (138, None, "axis:int32=1 tiles:int32=2"),
}

# Later detectors each add fields of their own to these.
EXTENDED_BLOCKS = ("detection_output_param", "norm_param", "prior_box_param")

# Each V1 layer type, as NAME=number, and the type that replaced it.
V1_TYPES = {
    "NONE=0": "a layer in the V0 form, or with no type",
    "ACCURACY=1": "Accuracy",
    "BNLL=2": "BNLL",
    "CONCAT=3": "Concat",
    "CONVOLUTION=4": "Convolution",
    "DATA=5": "Data",
    "DROPOUT=6": "Dropout",
    "EUCLIDEAN_LOSS=7": "EuclideanLoss",
    "FLATTEN=8": "Flatten",
    "HDF5_DATA=9": "HDF5Data",
    "HDF5_OUTPUT=10": "HDF5Output",
    "IM2COL=11": "Im2col",
    "IMAGE_DATA=12": "ImageData",
    "INFOGAIN_LOSS=13": "InfogainLoss",
    "INNER_PRODUCT=14": "InnerProduct",
    "LRN=15": "LRN",
    "MULTINOMIAL_LOGISTIC_LOSS=16": "MultinomialLogisticLoss",
    "POOLING=17": "Pooling",
    "RELU=18": "ReLU",
    "SIGMOID=19": "Sigmoid",
    "SOFTMAX=20": "Softmax",
    "SOFTMAX_LOSS=21": "SoftmaxWithLoss",
    "SPLIT=22": "Split",
    "TANH=23": "TanH",
    "WINDOW_DATA=24": "WindowData",
    "ELTWISE=25": "Eltwise",
    "POWER=26": "Power",
    "SIGMOID_CROSS_ENTROPY_LOSS=27": "SigmoidCrossEntropyLoss",
    "HINGE_LOSS=28": "HingeLoss",
    "MEMORY_DATA=29": "MemoryData",
    "ARGMAX=30": "ArgMax",
    "THRESHOLD=31": "Threshold",
    "DUMMY_DATA=32": "DummyData",
    "SLICE=33": "Slice",
    "MVN=34": "MVN",
    "ABSVAL=35": "AbsVal",
    "SILENCE=36": "Silence",
    "CONTRASTIVE_LOSS=37": "ContrastiveLoss",
    "EXP=38": "Exp",
    "DECONVOLUTION=39": "Deconvolution",
}

_ENUMS = {
    "Coding": "CORNER=1 CENTER_SIZE=2 CORNER_SIZE=3",
    "Combination": "PROD=0 SUM=1 MAX=2",
    "Engine": "DEFAULT=0 CAFFE=1 CUDNN=2 LIBDNN=3 INTEL_SPATIAL=4 FFT=5 MKL2017=1000 MKLDNN=1001 DEPTHWISE=1002",
    "Fan": "FAN_IN=0 FAN_OUT=1 AVERAGE=2",
    "Fitting": "WARP=1 FIT_SMALL_SIZE=2 FIT_LARGE_SIZE_AND_PAD=3",
    "Interpolation": "LINEAR=1 AREA=2 NEAREST=3 CUBIC=4 LANCZOS4=5",
    "Padding": "CONSTANT=1 MIRRORED=2 REPEAT_NEAREST=3",
    "Phase": "TRAIN=0 TEST=1",
    "Pool": "MAX=0 AVE=1 STOCHASTIC=2",
    "Reduction": "SUM=1 ASUM=2 SUMSQ=3 MEAN=4",
    "Region": "ACROSS_CHANNELS=0 WITHIN_CHANNEL=1",
    "Rounding": "CEIL=0 FLOOR=1",
    "Sharing": "STRICT=0 PERMISSIVE=1",
    "V1Type": " ".join(V1_TYPES),
}

_MESSAGES = {
    "Net": """name:string=1 layers:V1Layer*=2 input:string*=3 input_dim:int32*=4 force_backward:bool=5 state:State=6
        debug_info:bool=7 input_shape:Shape*=8 layer:Layer*=100""",
    "Layer": """name:string=1 type:string=2 bottom:string*=3 top:string*=4 loss_weight:float*=5 param:Spec*=6
        blobs:Blob*=7 include:Rule*=8 exclude:Rule*=9 phase:Phase=10 propagate_down:bool*=11 foreign:string*=10000 """
    + " ".join(f"{name}:{name}={number}" for name, (number, _, _) in BLOCKS.items()),
    "V1Layer": """bottom:string*=2 top:string*=3 name:string=4 type:V1Type=5 blobs:Blob*=6 blobs_lr:float*=7
        weight_decay:float*=8 include:Rule*=32 exclude:Rule*=33 loss_weight:float*=35 param:string*=1001
        blob_share_mode:Sharing*=1002 foreign:string*=10000 """
    + " ".join(f"{name}:{name}={number}" for name, (_, number, _) in BLOCKS.items() if number),
    "Blob": """num:int32=1 channels:int32=2 height:int32=3 width:int32=4 data:float*=5 shape:Shape=7
        double_data:double*=8""",
    "Filler": """type:string=1 value:float=2 min:float=3 max:float=4 mean:float=5 std:float=6 sparse:int32=7
        variance_norm:Fan=8""",
    "Resizing": """prob:float=1 resize_mode:Fitting=2 height:uint32=3 width:uint32=4 pad_mode:Padding=5
        pad_value:float*=6 interp_mode:Interpolation*=7 height_scale:uint32=8 width_scale:uint32=9""",
    "Rule": "phase:Phase=1 min_level:int32=2 max_level:int32=3 stage:string*=4 not_stage:string*=5",
    "Saving": """output_directory:string=1 output_name_prefix:string=2 output_format:string=3 label_map_file:string=4
        name_size_file:string=5 num_test_image:uint32=6 resize_param:Resizing=7""",
    "Shape": "dim:int64*=1",
    "Spec": "name:string=1 share_mode:Sharing=2 lr_mult:float=3 decay_mult:float=4",
    "State": "phase:Phase=1 level:int32=2 stage:string*=3",
    "Suppression": "nms_threshold:float=1 top_k:int32=2 eta:float=3",
    # A caffemodel seen only as weights, so that nothing else that a fork put there can get in the way.
    "Weights": "layers:V1LayerWeights*=2 layer:LayerWeights*=100",
    "LayerWeights": "name:string=1 blobs:Blob*=7",
    "V1LayerWeights": "name:string=4 blobs:Blob*=6",
    **{name: fields for name, (_, _, fields) in BLOCKS.items()},
}


@cache
def _pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe")
    for name, values in _ENUMS.items():  # Each in a message of its own, as their values would clash in one scope.
        enum = file.message_type.add(name=name).enum_type.add(name="Value")
        for label, number in re.findall(r"(\w+)=(\d+)", values):
            enum.value.add(name=label, number=int(number))
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for label, type, repeats, number in re.findall(r"(\w+):(\w+)(\*?)=(\d+)", fields):
            field = message.field.add(name=label, number=int(number))
            field.label = field.LABEL_REPEATED if repeats else field.LABEL_OPTIONAL
            if type in _ENUMS:
                field.type, field.type_name = field.TYPE_ENUM, f".caffe.{type}.Value"
            elif type in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".caffe.{type}"
            else:
                field.type = field.Type.Value(f"TYPE_{type.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def new_message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"caffe.{name}"))()
