"""How products are called: outputs, bad input, `prepare`, torch.compile, traces and the kernels that they need."""

import pytest
import torch

import fi_core
import fi_trace
from fi_core.testing import assert_matches
from fi_gemm import Quantized, grouped_linear, linear, prepare
from fi_gemm.parts import as_given
from gemm_cases import BF16, E4M3, FP16, FP32, UNTOUCHED, Form, Problem, Side
from gemm_forms import FP8_BLOCKS, MXFP4, OPTIONS, PLAIN, RAGGED, WIDENED
from runtime_support import needs_compilers
from trace_cases import command, consumer

CPU = torch.device("cpu")
FORMS = [PLAIN, MXFP4, FP8_BLOCKS, RAGGED, WIDENED, *(form for form, _ in OPTIONS)]


def plain(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def fp8(*shape, factor=None):
    return Quantized("fp8", plain(*shape, dtype=E4M3), factor=None if factor is None else torch.ones(factor))


def mxfp8(rows, scale_rows, layout):
    return Quantized("mxfp8", plain(rows, 32, dtype=E4M3), plain(scale_rows, 4, dtype=torch.uint8), layout=layout)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


X, W, WS, INDPTR = plain(4, 32), plain(6, 32), plain(2, 6, 32), ints(0, 1, 4)
BLOCKS = Quantized("fp8_1x128", plain(4, 32, dtype=E4M3), torch.ones(4, 1))
SHUFFLED = as_given(plain(32, 32))._replace(order="shuffled")
REFUSALS = {
    "x is a list": lambda: linear([1.0], W),
    "weight is a NoneType": lambda: linear(X, None),
    "bias is a float": lambda: linear(X, W, 1.0),
    "out is a str": lambda: linear(X, W, out="x"),
    "indptr is a list": lambda: grouped_linear(X, WS, indptr=[0, 1, 4]),
    "x has dtype torch.float8_e4m3fn": lambda: linear(X.to(E4M3), W),
    "weight has dtype torch.uint8": lambda: linear(X, W.to(torch.uint8)),
    "weight has dtype torch.float16, but needs that of x": lambda: linear(X, W.half()),
    r"x has shape \(4, 16\), but needs rows of 32": lambda: linear(X[:, :16], W),
    r"x has shape \(\)": lambda: linear(X[0, 0], W),
    r"weight has shape \(2, 6, 32\), but needs 2": lambda: linear(X, WS),
    r"weights has shape \(6, 32\), but needs 3": lambda: grouped_linear(X, prepare(W), indptr=INDPTR),
    r"weight has shape \(32,\), but needs 2 or 3": lambda: prepare(W[0]),
    "weight is not quantised, but an x in fp8 needs": lambda: linear(fp8(4, 32), W),
    "weight is mxfp8, but an x in fp8_1x128 needs fp8 or": lambda: linear(BLOCKS, mxfp8(6, 8, "8x4")),
    r"x has a factor of shape \(4, 1\)": lambda: linear(fp8(4, 32, factor=(4, 1)), fp8(6, 32)),
    "x has 2 factors": lambda: linear(fp8(2, 4, 32, factor=2), fp8(6, 32)),
    r"bias has shape \(5,\), but needs \(6,\)": lambda: linear(X, W, plain(5)),
    r"bias has shape \(6,\), but needs \(2, 6\)": lambda: grouped_linear(X, WS, plain(6), indptr=INDPTR),
    "bias is on meta": lambda: linear(X, W, plain(6).to("meta")),
    "activation is 'relu'": lambda: linear(X, W, activation="relu"),
    "activation needs a weight with an even number of rows": lambda: linear(X, W[:5], activation="silu"),
    "a shuffled weight needs .* not 32 and silu": lambda: linear(X, SHUFFLED, activation="silu"),
    "a shuffled weight needs .* not 6 and None": lambda: linear(X, as_given(W)._replace(order="shuffled")),
    r"out has shape \(4, 6\), but needs \(4, 3\)": lambda: linear(X, W, activation="gelu", out=plain(4, 6)),
    "out has dtype torch.bfloat16, but needs torch.float16": lambda: linear(X, W, out=plain(4, 6), out_dtype=FP16),
    "out_dtype is torch.float8_e4m3fn": lambda: linear(X, W, out_dtype=E4M3),
    r"x has shape \(4, 32\), but needs 2 dimensions with indptr": lambda: grouped_linear(X, WS),
    r"x has shape \(2, 6, 32\), but needs 2 dimensions with": lambda: grouped_linear(WS, WS, indptr=INDPTR),
    "counts was given": lambda: grouped_linear(X, WS, indptr=INDPTR, counts=ints(1, 3)),
    r"counts has shape \(1,\), but needs \(2,\)": lambda: grouped_linear(WS, WS, counts=ints(1)),
    "indptr is empty": lambda: grouped_linear(X, WS, indptr=ints()),
    "indptr has dtype torch.float32": lambda: grouped_linear(X, WS, indptr=INDPTR.float()),
    "without weight_ids needs 1 matrices": lambda: grouped_linear(X, WS, indptr=ints(0, 4)),
    r"weight_ids has shape \(1,\), but needs \(2,\)": lambda: grouped_linear(X, WS, indptr=INDPTR, weight_ids=ints(0)),
    "weight has the layout 128x4_groups": lambda: linear(X, mxfp8(6, 128, "128x4_groups")),
    "x has the layout 128x4_groups": lambda: linear(mxfp8(4, 128, "128x4_groups"), fp8(6, 32)),
    "x has 128 rows of scales, but its groups need 256": lambda: grouped_linear(
        mxfp8(4, 128, "128x4_groups"), fp8(2, 6, 32), indptr=INDPTR
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused(message):
    with pytest.raises(TypeError if " is a " in message else ValueError, match=message):
        REFUSALS[message]()


def test_only_the_cpu_takes_fp32_operands():
    x, w = torch.randn(3, 16), torch.randn(5, 16)
    assert_matches(linear(x, w), x.double() @ w.double().T)
    with fi_core.dry_run("a100"), pytest.raises(ValueError, match="x has dtype torch.float32, but on a GPU"):
        linear(x, w)


def test_the_dtype_of_the_result():
    assert linear(X.half(), fp8(6, 32)).dtype is FP16
    assert linear(fp8(4, 32), fp8(6, 32)).dtype is BF16
    assert linear(X, W, out_dtype=FP32).dtype is FP32


def test_a_parameter_is_a_weight():
    weight = torch.nn.Parameter(torch.randn(6, 32))
    x = torch.randn(4, 32)
    for given in (weight, prepare(weight)):
        assert_matches(linear(x, given), x.double() @ weight.detach().double().T)


@pytest.mark.parametrize("side", [Side(), *(Side(format, "8x4") for format in ("mxfp8", "mxfp4", "nvfp4"))], ids=str)
def test_prepare_leaves_its_input_alone(side):
    problem = Problem(Form(w=side), 3, 40, 96, CPU)
    weight, before = problem.w, problem.run()
    problem.w = prepare(weight)
    assert prepare(problem.w) is problem.w and problem.w.shape == (40, 96) and problem.w.data.is_contiguous()
    assert torch.equal(problem.run(), before)
    problem.w = weight
    assert torch.equal(problem.run(), before)


def test_prepare_copies_no_weight_that_is_ready():
    weight = fp8(6, 32)
    assert prepare(W).data.data_ptr() == W.data_ptr() and prepare(weight).data.data_ptr() == weight.data.data_ptr()


def test_prepared_fp4_is_what_kernels_expect():
    data = torch.tensor([0x10, 0x32, 0x54, 0x76] + [0x88] * 4 + [0x99] * 4 + [0xAA] * 4, dtype=torch.uint8).repeat(3, 2)
    scales = torch.tensor([[128, 0], [140, 131], [255, 127]], dtype=torch.uint8)
    prepared = prepare(Quantized("mxfp4", data, scales))
    assert prepared.data[0, :16].tolist() == [byte for j in range(8) for byte in (0x80 + j, 0xA9)]
    assert prepared.scales.view(32, 16)[:2, :2].tolist() == [[128, 0], [128, 119]] and prepared.scales.max() == 128
    assert prepared.factor[0, :2].tolist() == [1, 2**12] and prepared.factor[0, 2].isnan()


@pytest.mark.parametrize("form", [PLAIN, MXFP4, *(OPTIONS[i][0] for i in (9, 13, 19, 25, 27))], ids=str)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_compiles_whole(form, dynamic):
    torch.compiler.reset()
    problem = Problem(form, 5, 32, 128, CPU)
    expected = problem.run()
    out = expected.where(expected == UNTOUCHED, 0)
    torch.compile(problem.call, fullgraph=True, dynamic=dynamic, backend="aot_eager")(out=out)
    assert torch.equal(out, expected)


def test_prepare_and_leading_axes_compile_too():
    def layer(x, weight):
        return linear(x.view(2, 3, 64), prepare(weight), activation="silu")

    problem = Problem(Form(w=Side("mxfp4", "8x4", "rows")), 6, 32, 64, CPU)
    inputs = problem.x.contiguous(), problem.w
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs), layer(*inputs))


def test_the_plain_product_has_the_canonical_definition():
    definition = linear.fi_trace(x=X.half(), weight=prepare(W.half()))
    tensors = definition["inputs"] | definition["outputs"]
    assert (definition["name"], definition["op_type"]) == ("gemm_n6_k32", "gemm")
    assert {key: "".join(x["shape"]) for key, x in tensors.items()} == {"A": "MK", "B": "NK", "C": "MN"}
    assert {x["dtype"] for x in tensors.values()} == {"float16"}
    assert {name: axis.get("value") for name, axis in definition["axes"].items()} == {"M": None, "N": 6, "K": 32}


@pytest.mark.parametrize(
    ("form", "name"),
    [
        (PLAIN, "gemm_n32_k128_bf16"),
        (FP8_BLOCKS, "gemm_fp8_1x128_by_fp8_128x128_n32_k128"),
        (MXFP4, "gemm_plain_by_mxfp4_n32_k128_B_by_row_B_factor_w_layout_128x4_w_order_packed"),
        (RAGGED, "grouped_gemm_w6_n32_k128_bf16_indptr_weight_ids"),
        (Form(Side("nvfp4"), Side("nvfp4"), grouping="batched"), "batched_gemm_nvfp4_by_nvfp4_n32_k128"),
    ],
    ids=str,
)
def test_names_say_the_formats(form, name, tmp_path):
    with fi_trace.dump(tmp_path):
        Problem(form, 5, 32, 128, CPU).call()
    assert [file.stem for file in tmp_path.iterdir()] == [name]


@pytest.mark.filterwarnings("error:fi-trace")
def test_every_form_is_recorded_and_replayed(tmp_path):
    forms = set(FORMS)
    with fi_trace.record(tmp_path, tensors=True):
        for form in forms:
            Problem(form, 5, 32, 128, CPU).run()
    assert f"{len(forms)} of {len(forms)} workloads passed" in command("replay", tmp_path, "--device", "cpu")
    assert len(consumer().TraceSet.from_path(tmp_path).definitions) == len(forms)


@pytest.mark.parametrize("name", ["x", "weight", "out"])
@pytest.mark.parametrize(("strides", "is_copied"), [((1040, 1), False), ((2048, 2), True), ((512, 1), True)])
def test_cublas_gets_no_matrix_that_torch_would_copy(name, strides, is_copied):
    given = {name: torch.empty(1024, 1024, dtype=BF16, device="meta") for name in ("x", "weight", "out")}
    given[name] = torch.empty_strided((1024, 1024), strides, dtype=BF16, device="meta")
    with fi_core.dry_run("a100") as specs:
        linear(**given)
    assert bool(specs) == is_copied


@pytest.mark.parametrize("has_bias", [False, True])
def test_cublas_takes_parameters(has_bias, kernel_device):
    x, w, bias = (torch.nn.Parameter(torch.randn(*shape).to(kernel_device, FP16)) for shape in [(768, 8)] * 2 + [[768]])
    y = linear(x, w, bias if has_bias else None)
    assert not y.requires_grad and not y.is_inference()
    assert_matches(y, (x.double() @ w.double().T + bias * has_bias).detach())


def general_specs(form, sizes, card):
    with fi_core.dry_run(card) as specs:
        for m, n, k in sizes:
            Problem(form, m, n, k, CPU).run()
    return specs


def test_other_sizes_need_no_other_kernel():
    assert len(general_specs(MXFP4, [(1, 64, 64), (7, 576, 96), (16, 8, 2880)], "a100")) == 1


@needs_compilers
def test_the_largest_tiles_fit_the_smallest_card():
    forms = [PLAIN, FP8_BLOCKS, Form(w=Side("fp8_1x128")), Form(w=Side("mxfp8"), dtype=FP16)]
    entries = fi_core.build(spec for form in forms for spec in general_specs(form, [(300, 64, 128)], "a10"))
    assert max(entry.shared_bytes for entry in entries) <= fi_core.CARDS["a10"].shared_bytes
