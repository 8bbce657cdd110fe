"""The layers of SSD, against loops that follow Caffe's own."""

from itertools import product

import numpy as np
import pytest

import nncompiler
from tests.compiled import run_bundle
from tests.frontends.formats import build, layer, ort, rand, refusal, run, save_caffe
from tests.onnx_models import assert_close

IMAGE, FEATURES = rand(2, 3, 20, 30), rand(2, 4, 3, 5)
CLASSES, VARIANCE = 4, [0.1, 0.1, 0.2, 0.2]
SIZES = [(8, 8), (12, 12), (8 * 2**0.5, 8 / 2**0.5), (8 / 2**0.5, 8 * 2**0.5)]
PRIOR_BOX = f"min_size: 8 max_size: 18 aspect_ratio: 2 variance: {VARIANCE}"


def priors(sizes, variance, pixels=(30, 20), steps=(30 / 5, 20 / 3), offset=0.5, limits=(-np.inf, np.inf)):
    boxes = []
    for row, column, (width, height) in product(range(3), range(5), sizes):
        x, y = (column + offset) * steps[0], (row + offset) * steps[1]
        boxes.append(np.divide([x - width / 2, y - height / 2, x + width / 2, y + height / 2], pixels * 2))
    return np.float32([np.clip(boxes, *limits), [variance] * len(boxes)]).reshape(1, 2, -1)


PRIORS = priors(SIZES, VARIANCE)
COUNT = PRIORS.size // 8


def prior_layer(settings=PRIOR_BOX, bottoms="features image", top="y"):
    return layer("PriorBox", f"prior_box_param {{ {settings} }}", bottoms, top)


def detection_layer(settings, bottoms="loc conf priors"):
    return layer("DetectionOutput", f"detection_output_param {{ num_classes: {CLASSES} {settings} }}", bottoms)


def decode(offsets, prior, coding):
    size = prior[2:] - prior[:2]
    if coding != "CENTER_SIZE":
        return prior + offsets * (1 if coding == "CORNER" else np.tile(size, 2))
    centre, sides = (prior[:2] + prior[2:]) / 2 + offsets[:2] * size, np.exp(offsets[2:]) * size
    return np.concatenate([centre - sides / 2, centre + sides / 2])


def overlap(a, b):
    sides = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
    return sides.prod() / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - sides.prod()) if min(sides) > 0 else 0


def detections(loc, conf, coding="CORNER", background=0, bar=-np.inf, iou=0.3, top=None, keep=None, **options):
    anchors, variances = PRIORS.reshape(2, COUNT, 4)
    rows = []
    for image in range(len(loc)):
        offsets = np.broadcast_to(loc[image].reshape(COUNT, -1, 4), (COUNT, CLASSES, 4))
        found = []
        for label in sorted(set(range(CLASSES)) - {background}):
            scores, picked = conf[image].reshape(COUNT, CLASSES)[:, label], []
            for at in sorted(np.flatnonzero(scores > bar), key=lambda at: -scores[at])[:top]:
                box = decode(offsets[at, label] * options.get("variance", variances[at]), anchors[at], coding)
                box = box.clip(0, 1) if options.get("clip") else box
                if all(overlap(box, other) <= iou for other in picked):
                    picked.append(box)
                    found.append([image, label, scores[at], *box])
        rows += sorted(sorted(found, key=lambda row: -row[2])[:keep], key=lambda row: row[1])
    return np.float32([[rows or [[image, *[-1] * 6] for image in range(len(loc))]]])


@pytest.mark.parametrize(
    ("settings", "bottoms", "expected"),
    [
        (PRIOR_BOX, "features image", PRIORS),
        (
            "min_size: 4.9 min_size: 9 aspect_ratio: [4, 1, 4] flip: false clip: true step: 7 offset: 0",
            "features image",
            priors([(4, 4), (8, 2), (9, 9), (18, 4.5)], [0.1] * 4, steps=(7, 7), offset=0, limits=(0, 1)),
        ),
        (
            "min_size: 6 aspect_ratio: [4, 0.25] variance: 2 img_h: 50 img_w: 40 step_h: 3 step_w: 9",
            "features image",
            priors([(6, 6), (12, 3), (3, 12)], [2] * 4, (40, 50), (9, 3)),
        ),
        ("min_size: 6 img_size: 60", "features", priors([(6, 6)], [0.1] * 4, (60, 60), (12, 20))),
    ],
)
def test_prior_box(settings, bottoms, expected, tmp_path):
    feeds = {"image": IMAGE, "features": FEATURES}
    assert_close(run(save_caffe(tmp_path, prior_layer(settings, bottoms), feeds), feeds)["y"], expected)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ("", {}),
        ("code_type: CORNER_SIZE background_label_id: -1", {"coding": "CORNER_SIZE", "background": -1}),
        ("code_type: CENTER_SIZE clip: 1 keep_top_k: 9", {"coding": "CENTER_SIZE", "clip": True, "keep": 9}),
        ("nms_param { nms_threshold: 0.1 top_k: 7 eta: 0.9 }", {"iou": 0.1, "top": 7}),
        ("share_location: false background_label_id: 2 nms_param { top_k: 20 }", {"background": 2, "top": 20}),
        ("variance_encoded_in_target: true confidence_threshold: 1", {"variance": 1, "bar": 1}),
        ("confidence_threshold: 2 keep_top_k: 20 nms_param { top_k: 999 }", {"bar": 2, "keep": 20}),
        ("confidence_threshold: 9", {"bar": 9}),
    ],
)
def test_detection_output(settings, options, tmp_path):
    loc, conf = rand(2, COUNT * 4 * (CLASSES if "share" in settings else 1)) / 2, rand(2, COUNT * CLASSES, seed=1)
    conf[0, 5] = np.nan
    feeds = {"loc": loc, "conf": conf, "priors": PRIORS}
    path = save_caffe(tmp_path, detection_layer(settings), feeds)
    assert_close(run(path, feeds)["y"], detections(loc, conf, **options), tolerance=1e-6)


def detector(folder, *more):
    """One head and the tail, as SSD300's deploy file writes them."""
    layers = [prior_layer(top="priors")]
    for name in ("loc", "logits"):
        layers += [
            layer("Convolution", "convolution_param { num_output: 16 kernel_size: 1 }", "features", f"{name}/conv"),
            layer("Permute", "permute_param { order: [0, 2, 3, 1] }", f"{name}/conv", f"{name}/perm"),
            layer("Flatten", "flatten_param { axis: 1 }", f"{name}/perm", name),
        ]
    settings = """share_location: true background_label_id: 0 nms_param { nms_threshold: 0.45 top_k: 10 }
        save_output_param { output_directory: "results" output_format: "VOC" resize_param { resize_mode: WARP } }
        code_type: CENTER_SIZE keep_top_k: 12 confidence_threshold: 0.7"""
    layers += [
        layer("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 4 } }", "logits", "rows"),
        layer("Softmax", "softmax_param { axis: 2 }", "rows", "softmax"),
        layer("Flatten", "flatten_param { axis: 1 }", "softmax", "conf"),
        detection_layer(settings),
    ]
    weights = {f"{name}/conv": [rand(16, 4, 1, 1, seed=len(name)), np.zeros(16, "f")] for name in ("loc", "logits")}
    return save_caffe(folder, "".join([*layers, *more]), {"image": IMAGE, "features": FEATURES}, weights), weights


def test_a_detector_on_the_device(tmp_path):
    path, weights = detector(tmp_path)
    nncompiler.compile(path, tmp_path / "bundle")
    for features in (FEATURES, FEATURES * np.float32([0, 0.3]).reshape(2, 1, 1, 1), FEATURES * 0):
        loc, logits = (ort("Conv", features, *blobs).transpose(0, 2, 3, 1) for blobs in weights.values())
        conf = ort("Softmax", logits.reshape(2, -1, CLASSES))
        expected = detections(loc, conf, "CENTER_SIZE", bar=0.7, iou=0.45, top=10, keep=12)
        assert_close(run_bundle(tmp_path / "bundle", {"image": IMAGE, "features": features})["y"], expected)


def test_random_weights_keep_the_count_of_detections(tmp_path):
    graph = build(detector(tmp_path)[0], random_weights=True)
    assert graph.outputs["y"].shape == (1, 1, *(symbol.size for symbol in graph.measures), 7)


def test_no_layer_reads_the_detections(tmp_path):
    path, _ = detector(tmp_path, layer("ReLU", "", "y", "z"))
    assert "layer 'z' (ReLU): it cannot take a tensor whose shape depends on run-time data" in refusal(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (prior_layer("max_size: 3"), "attribute 'min_size' is missing"),
        (prior_layer("min_size: 3 max_size: 3"), "a larger max_size for each min_size"),
        (prior_layer("min_size: 3 aspect_ratio: 0"), "must be positive"),
        (prior_layer("min_size: 3 variance: [1, 2]"), "one positive variance, or four"),
        (prior_layer("min_size: 3 step: 2 step_h: 2"), "its step is given both ways"),
        (prior_layer("min_size: 3 img_w: 2"), "its image size must be positive along both axes"),
        (prior_layer("min_size: 3", "features"), "it needs the image"),
        (prior_layer("min_size: 3 density: 2"), "attribute 'density': it is not supported"),
        (detection_layer("share_location: false"), "locations 2x240 do not hold 16 for each image and each of 60"),
        (detection_layer("", "loc conf conf"), "priors 2x240 must be 1x2xN"),
        (detection_layer("nms_param { nms_threshold: 0.6 eta: 0.9 }"), "an eta other than 1"),
        (detection_layer("keep_top_k: 0"), "it detects nothing"),
        (detection_layer("objectness_score: 0.01"), "attribute 'objectness_score': it is not supported"),
    ],
)
def test_a_bad_layer_is_refused_and_can_be_cut_off(text, message, tmp_path):
    feeds = {"image": IMAGE, "features": FEATURES, "loc": rand(2, 240), "conf": rand(2, 240), "priors": PRIORS}
    path = save_caffe(tmp_path, text, feeds)
    assert message in refusal(path)
    assert list(build(path, outputs=["loc"]).outputs) == ["loc"]
