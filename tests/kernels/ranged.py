"""Compile a model for ranges of shapes, and hold it to onnxruntime at several of them."""

import numpy as np

import nncompiler
from nncompiler.driver.check.bundles import poison
from tests.compiled import compile_model
from tests.onnx_models import assert_outputs_close, make_model, run_onnxruntime


class Ranged:
    """`shapes` has each float input's extents: a number, or the name of one of the `ranges`."""

    def __init__(self, nodes, shapes, ranges, weights=None, outputs=("y",)):
        self.shapes, self.ranges = shapes, ranges
        self.model = make_model(nodes, dict.fromkeys(shapes, np.zeros((), np.float32)), list(outputs), weights)
        for value in self.model.graph.input:
            for extent in shapes[value.name]:
                value.type.tensor_type.shape.dim.add(
                    **{"dim_param" if isinstance(extent, str) else "dim_value": extent}
                )

    def feeds(self, point, random):
        shapes = {name: [point.get(extent, extent) for extent in shape] for name, shape in self.shapes.items()}
        return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    def points(self, random, count=3):
        """Both corners of the ranges, and some between."""
        picks = [max, min, *[lambda extents: int(random.choice(extents))] * count]
        return [{name: pick(extents) for name, extents in self.ranges.items()} for pick in picks]

    def compile(self, folder, **options):
        return compile_model(self.model, folder, dim=self.ranges, **options)

    def check(self, folder, random, tolerance=1e-4, reference=run_onnxruntime, **options):
        bundle = self.compile(folder, **options)
        with nncompiler.load(bundle) as model:
            for point in self.points(random):
                feeds = self.feeds(point, random)
                for plan in model._executable.plans:
                    poison(plan)
                assert_outputs_close(model.run(feeds), reference(self.model, feeds), tolerance=tolerance)
        return bundle
