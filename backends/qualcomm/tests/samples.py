"""Lowers the rules' samples for HTP, alone or several in one compile."""

import etnpu
from etnpu.backends.qualcomm.cost.estimate import estimated_cycles
from etnpu.backends.qualcomm.tests import harness
from etnpu.backends.qualcomm.utils import sdk
from etnpu.backends.transforms.tests.faults import Bench
from etnpu.exir.tests.toy import cpu_ops, delegates


class Emulator(Bench):
    def lower(self, sample, mode, model, inputs, off=()):
        options, quantized = sample.options, None
        if options.get("quantized_by_stock"):
            sdk.ensure_sdk()  # ExecuTorch's own quantizer would try to download one.
            quantized = harness.quantize(model, inputs, mode)
        with etnpu.installed(disabled_rules=off, **options.get("install", {})):
            if kept := options.get("keep_float"):
                given = {"quantize": mode, "calibration": [inputs], "keep_float": kept}
                quantized = etnpu.lower(model, inputs, soc="SM8650", verify=False, **given).quantized
            if quantized:
                return harness.qnn.to_edge_transform_and_lower_to_qnn(quantized, inputs, harness.specs(mode))
            shapes = options.get("dynamic_shapes")
            return harness.lower(model, inputs, mode, socs=options.get("socs", ""), dynamic_shapes=shapes)

    def run(self, program, inputs):
        with etnpu.installed():
            return harness.run(program, inputs)[0]

    def tolerance(self, sample, mode):
        return sample.options.get("tolerance") or harness.TOLERANCE[mode]

    def is_whole(self, program):
        return (len(delegates(program)), cpu_ops(program)) == (1, [])

    def cycles(self, program):
        with etnpu.installed():
            return estimated_cycles(program.exported_program())
