"""The table of operators, against the tests that ship with onnx and against ONNX Runtime."""

import re
import warnings
from collections import defaultdict
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from robust_det.detectors.onnx.network import Network
from robust_det.detectors.onnx.operators import OPERATORS
from robust_det.detectors.onnx.operators.table import from_array

TYPES = set(map(np.dtype, ["float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"]))
# No detector uses these, and they must raise an error.
REFUSED = re.compile(r"training_mode|with_argmax|roialign_mode_max|if_opt|seq_none")
# This one counts what lies past the padding, and ONNX Runtime and torch do not.
DISPUTED = re.compile(r"dilations_large_count_include_pad_is_1_ceil_mode_is_True")
STANDARD = [name for name in OPERATORS if onnx.defs.has(name)]


def arrays(value):
    if isinstance(value, list):
        return list(map(arrays, value))
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def flat(values):
    return [part for value in values for part in (value if isinstance(value, list) else [value])]


def in_torch(model, inputs, device):
    def tensor(value):
        return list(map(tensor, value)) if isinstance(value, list) else from_array(value).to(device)

    with torch.device("meta"):  # where a tensor goes if an operator does not name its device
        outputs = Network.of(model).to(device)({}, *map(tensor, inputs))
    return [output.cpu().numpy() for output in flat(outputs)]


def in_onnx_runtime(model, inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)})


def assert_same(ours, theirs, name=""):
    for our_array, their_array in zip(ours, theirs, strict=True):
        tolerance = 1e-2 if their_array.dtype == np.float16 else 1e-3
        assert our_array.shape == their_array.shape, name
        np.testing.assert_allclose(our_array, their_array.astype(float), tolerance, tolerance / 50, err_msg=name)


@pytest.fixture(scope="module")
def cases():
    """onnx's cases in the usual number formats, under each operator that they use."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    by_operator = defaultdict(list)
    for case in collected:
        operators = {node.op_type for node in case.model.graph.node} - {"Constant"}
        if operators <= OPERATORS.keys() and "expanded" not in case.name:
            inputs, outputs = (arrays(list(values)) for values in case.data_sets[0])
            if {array.dtype for array in flat(inputs + outputs)} <= TYPES:
                for name in operators:
                    by_operator[name].append((case.name, case.model, inputs, flat(outputs)))
    return by_operator


@pytest.mark.slow
def test_the_cases_that_ship_with_onnx(cases, device):
    distinct = {case[0]: case for listed in cases.values() for case in listed}
    for name, model, inputs, outputs in distinct.values():
        if REFUSED.search(name):
            with pytest.raises(ValueError, match="its operator"):
                in_torch(model, inputs, device)
        else:
            expected = in_onnx_runtime(model, inputs) if DISPUTED.search(name) else outputs
            assert_same(in_torch(model, inputs, device), expected, name)
    print(f"{len(distinct)} cases, of which {sum(bool(REFUSED.search(name)) for name in distinct)} are refused")
    assert set(STANDARD) - cases.keys() <= {"SequenceAt", "SequenceConstruct", "SequenceEmpty", "ConcatFromSequence"}


def noise(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


def model_of(nodes, inputs, opset):
    declared = [
        helper.make_tensor_value_info(f"x{index}", helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for index, array in enumerate(inputs)
    ]
    graph = helper.make_graph(nodes, "g", declared, list(map(helper.make_empty_tensor_value_info, nodes[-1].output)))
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)])


def assert_as_in_onnx_runtime(name, opset, inputs, attributes, device):
    outputs = ["y", "z"] if name in ("TopK", "Split") else ["y"]
    node = helper.make_node(name, [f"x{index}" for index in range(len(inputs))], outputs, **attributes)
    model = model_of([node], inputs, opset)
    assert_same(in_torch(model, inputs, device), in_onnx_runtime(model, inputs), str(attributes))


MAPS = noise(2, 4, 7, 10)
REGIONS = [MAPS, np.float32([[1, 1, 6, 5], [0.5, 2, 9, 3]]), np.int64([1, 0])]
EMPTY = np.zeros((0, 8), np.float32)


@pytest.mark.parametrize(
    ("name", "opset", "inputs", "attributes"),
    [
        ("Softmax", 11, [MAPS], {}),
        ("LogSoftmax", 11, [MAPS], {"axis": 2}),
        ("Upsample", 7, [MAPS], {"scales": [1.0, 1.0, 2.0, 3.0]}),
        ("Upsample", 9, [MAPS, np.float32([1, 1, 2, 1.5])], {"mode": "linear"}),
        ("Resize", 10, [MAPS, np.float32([1, 1, 0.6, 2.5])], {}),
        ("Slice", 9, [MAPS], {"starts": [1, -3], "ends": [99, -1], "axes": [3, 1]}),
        ("Slice", 13, [MAPS, *np.int64([[-1], [-(2**63)], [1], [-1]])], {}),
        ("Pad", 9, [MAPS], {"pads": [0, 0, 1, 2, 0, 0, 3, 0], "value": 0.5}),
        ("Clip", 9, [MAPS], {"min": 0.0, "max": 0.6}),
        ("TopK", 9, [MAPS], {"k": 3, "axis": 2}),
        ("TopK", 11, [MAPS.round(), np.int64([5])], {}),
        ("Split", 11, [MAPS], {"axis": 1}),
        ("Split", 11, [MAPS], {"axis": -1, "split": [3, 7]}),
        ("Squeeze", 11, [noise(1, 3, 1)], {"axes": [-1]}),
        ("Unsqueeze", 11, [MAPS], {"axes": [-1, 1]}),
        ("ReduceSum", 11, [MAPS], {"axes": [1, -1], "keepdims": 0}),
        ("ReduceProd", 13, [np.int64([2, 3, 4])], {"keepdims": 0}),
        ("RoiAlign", 10, REGIONS, {"output_height": 2, "output_width": 3}),
        ("GridSample", 16, [MAPS, noise(2, 3, 3, 2)], {"mode": "bilinear"}),
        ("BatchNormalization", 7, [MAPS, *np.abs(noise(4, 4))], {"spatial": 1}),
        ("Conv", 11, [MAPS, noise(6, 2, 3, 2), noise(6)], {"group": 2, "auto_pad": "SAME_UPPER", "strides": [2, 3]}),
        ("Conv", 11, [MAPS, noise(6, 4, 3, 3)], {"dilations": [2, 1], "pads": [0, 1, 2, 1]}),
        ("Conv", 11, [MAPS, noise(6, 4, 1, 1), noise(6)], {"pads": [0, 1, 2, 1]}),
        ("ConvTranspose", 11, [MAPS, noise(4, 3, 3, 3), noise(6)], {"group": 2, "strides": [2, 2], "pads": [1] * 4}),
        ("MatMul", 13, [MAPS, noise(10)], {}),
        ("Reshape", 13, [EMPTY, np.int64([-1, 4])], {}),
    ],
)
def test_older_opsets_and_rarer_forms(name, opset, inputs, attributes, device):
    assert_as_in_onnx_runtime(name, opset, inputs, attributes, device)


@pytest.mark.parametrize(
    "frame", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
def test_resize_in_every_combination(frame, device):
    nearest = [{"nearest_mode": mode} for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")]
    smooth = [{"mode": mode, "antialias": flag} for mode, flag in product(("linear", "cubic"), (0, 1))]
    for attributes, scales in product(nearest + smooth, [(2, 2), (0.5, 0.3), (1.7, 0.75)]):
        inputs = [MAPS, np.float32([]), np.float32([1, 1, *scales])]
        assert_as_in_onnx_runtime("Resize", 19, inputs, attributes | {"coordinate_transformation_mode": frame}, device)


@pytest.mark.parametrize(
    ("name", "weights", "attributes"),
    [
        ("BatchNormalization", np.abs(noise(4, 4)), {}),
        ("InstanceNormalization", noise(2, 4), {}),
        ("Conv", [noise(4, 1, 3, 3)], {"group": 4}),
        ("Conv", [noise(4, 4, 1, 1)], {}),
        ("ConvTranspose", [noise(4, 4, 2, 2)], {"strides": [2, 2]}),
        ("MaxPool", [], {"kernel_shape": [2, 2]}),
        ("AveragePool", [], {"kernel_shape": [2, 2]}),
        ("Upsample", [], {"scales": [1.0, 1.0, 2.0, 2.0], "mode": "linear"}),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_gradient_of_a_layer_whose_map_becomes_tokens(name, weights, attributes, layout, device):
    """The gradient then has unusual strides, which torch's batch norm on the CPU misreads for one image."""
    node = helper.make_node(name, [f"x{index}" for index in range(1 + len(weights))], ["y"], **attributes)
    network = Network.of(model_of([node], [MAPS, *weights], 9)).to(device)
    x, *weights = (torch.tensor(array, dtype=torch.float64, device=device) for array in (MAPS[:1], *weights))

    def tokens(maps):
        return network({}, maps.contiguous(memory_format=layout), *weights)[0].flatten(2).mT.contiguous()

    x.requires_grad_()
    mix = torch.randn_like(tokens(x))
    (gradient,) = torch.autograd.grad((tokens(x) * mix).sum(), x)
    step = 1e-7 * gradient.sign()
    difference = ((tokens(x + step) - tokens(x - step)) * mix).sum() / 2
    assert difference.item() == pytest.approx((gradient * step).sum().item(), rel=1e-4)


def test_sequences(device):
    nodes = [
        helper.make_node("SequenceConstruct", ["x0", "x1"], ["pair"]),
        helper.make_node("SequenceAt", ["pair", "x2"], ["last"]),
        helper.make_node("SequenceEmpty", [], ["none"]),
        helper.make_node("SequenceInsert", ["none", "last"], ["one"]),
        helper.make_node("ConcatFromSequence", ["one"], ["y"], axis=1, new_axis=1),
    ]
    inputs = [MAPS, MAPS + 1, np.array(-1)]
    assert_same(in_torch(model_of(nodes, inputs, 13), inputs, device), [MAPS[:, None] + 1])


def test_an_unknown_attribute_is_not_dropped(device):
    model = model_of([helper.make_node("LeakyRelu", ["x0"], ["y"], beta=2.0)], [MAPS], 13)
    with pytest.raises(ValueError, match=r"its operator LeakyRelu .*beta"):
        in_torch(model, [MAPS], device)


def test_a_number_format_that_torch_lacks_is_named(device):
    model = model_of([helper.make_node("QuantizeLinear", ["x0", "x1", "zero"], ["y"])], [MAPS, np.float32([1])], 21)
    model.graph.initializer.append(helper.make_tensor("zero", onnx.TensorProto.INT4, [1], [0]))
    with pytest.raises(ValueError, match="its number format int4"):
        Network.of(model).to(device)


def quantising_slopes(values, scale, zero):
    x = torch.tensor(values, requires_grad=True)
    levels = OPERATORS["QuantizeLinear"].function(x, torch.tensor(scale), torch.tensor(zero, dtype=torch.uint8))
    return (torch.autograd.grad(levels.sum(), x)[0] * scale).tolist()


def test_the_gradient_crosses_saturation_but_not_an_activation_that_the_range_replaces():
    assert quantising_slopes([-9.0, 0.3, 9.0], 0.01, 128) == pytest.approx([1, 1, 1])
    assert quantising_slopes([-9.0, 0.3, 9.0], 0.01, 0) == pytest.approx([0, 1, 1])
    assert quantising_slopes([-9.0, 0.3, 9.0], 6 / 255, 0) == pytest.approx([0, 1, 0])


def every_quantisable_layer():
    node = helper.make_node
    nodes = [
        node("Conv", ["x0", "kernel", "bias"], ["a"], pads=[1] * 4),
        node("LeakyRelu", ["a"], ["b"], alpha=0.2),
        node("Sigmoid", ["a"], ["c"]),
        node("Mul", ["b", "c"], ["d"]),
        node("Add", ["d", "a"], ["e"]),
        node("Where", ["mask", "e", "b"], ["f"]),
        node("Relu", ["f"], ["g"]),
        node("MaxPool", ["g"], ["h"], kernel_shape=[2, 2]),
        node("AveragePool", ["f"], ["i"], kernel_shape=[2, 2]),
        node("Concat", ["h", "i"], ["j"], axis=1),
        node("GlobalAveragePool", ["j"], ["k"]),
        node("Flatten", ["k"], ["l"]),
        node("Gemm", ["l", "matrix", "row"], ["m"], transB=1),
        node("MatMul", ["m", "columns"], ["n"]),
        node("Softmax", ["n"], ["y"]),
    ]
    model = model_of(nodes, [MAPS], 17)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [2, 12]))
    constants = {"kernel": noise(6, 4, 3, 3) / 6, "bias": noise(6), "matrix": noise(5, 12) / 4, "row": noise(5)}
    constants |= {"columns": noise(5, 12) / 4, "mask": noise(10) > 0}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return model


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_what_onnx_runtimes_quantiser_writes(form, per_channel, device, tmp_path):
    onnx.save(every_quantisable_layer(), tmp_path / "float.onnx")
    options = {"per_channel": per_channel, "extra_options": {"ForceQuantizeNoInputCheck": True}}
    model = onnx.load(quantise(tmp_path / "float.onnx", form, [{"x0": MAPS}], **options))
    (ours,) = in_torch(model, [MAPS], device)
    (theirs,) = in_onnx_runtime(model, [MAPS])
    assert np.ptp(theirs) > 0.1
    np.testing.assert_allclose(ours, theirs, atol=2 / 255)


def quantise(file, form, feeds, **options):
    """Write the file beside itself in one of ONNX Runtime's three quantised forms."""
    from onnxruntime import quantization

    class Feeds(quantization.CalibrationDataReader):
        rest = iter(feeds)

        def get_next(self):
            return next(self.rest, None)

    result = file.with_name(f"{form}.onnx")
    unsigned = quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(file, result, weight_type=unsigned, **options)
    else:
        layout = quantization.QuantFormat[form]
        quantization.quantize_static(
            file, result, Feeds(), layout, activation_type=unsigned, reduce_range=True, **options
        )
    return result
