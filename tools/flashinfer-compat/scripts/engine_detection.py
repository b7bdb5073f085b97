"""Runs the code with which vLLM and SGLang look for FlashInfer, taken from their wheels, in this environment.

    VLLM_HAS_FLASHINFER_CUBIN=1 python engine_detection.py VLLM_WHEEL SGLANG_WHEEL

Neither engine need be installed. The rest of each, and the answer to "which GPU is this?", are mocks of an H100.
"""

import ast
import sys
import zipfile
from unittest import mock

import torch

REAL = {*sys.stdlib_module_names, "flashinfer", "packaging", "torch"}
VLLM_FINDS = {
    "has_flashinfer": True,
    "has_flashinfer_cubin": True,
    "has_flashinfer_autotune_v2": True,
    "has_flashinfer_cutedsl_moe_bf16": True,
    "has_flashinfer_cutlass_fused_moe": True,
    "has_flashinfer_fp8_blockscale_gemm": True,
    "has_flashinfer_msa": False,
    "has_flashinfer_nvlink_one_sided": False,
    "has_flashinfer_nvlink_two_sided": False,
    "has_flashinfer_sm90_nope_mla": False,
}


class Source:
    """One file of a wheel. Only its imports of real modules run at first."""

    def __init__(self, wheel, file, **mocks):
        with zipfile.ZipFile(wheel) as archive:
            self.body = ast.parse(archive.read(file)).body
        self.file, self.names = file, {"logger": mock.Mock(), **mocks}
        for node in self.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None) or node.names[0].name
                if module.split(".")[0] in REAL:
                    self.execute(node)

    def execute(self, *nodes):
        lazy_annotations = ast.parse("from __future__ import annotations").body
        exec(compile(ast.Module([*lazy_annotations, *nodes], []), self.file, "exec"), self.names)

    def run(self, *starts):
        """Run the top-level statements whose first line, after any decorators, starts in one of these ways."""
        for node in self.body:
            lines = ast.unparse(node).splitlines()
            if next(line for line in lines if not line.startswith("@")).startswith(starts):
                self.execute(node)
        return self.names


def vllm_answers(wheel):
    envs = mock.Mock()
    variable = Source(wheel, "vllm/envs.py")
    for node in (x for x in ast.walk(ast.Module(variable.body, [])) if isinstance(x, ast.Dict)):
        for key, value in zip(node.keys, node.values, strict=True):
            if getattr(key, "value", None) == "VLLM_HAS_FLASHINFER_CUBIN":
                envs.VLLM_HAS_FLASHINFER_CUBIN = eval(ast.unparse(value), variable.names)()
    platform = mock.Mock(is_device_capability=lambda capability: capability == 90)
    probes = Source(wheel, "vllm/utils/flashinfer.py", envs=envs, current_platform=platform)
    names = probes.run("def ", "_DEFAULT_CUDA_HOME")
    answers = {name: probe() for name, probe in names.items() if name.startswith("has_fl") and not _takes_any(probe)}
    for name, expected in VLLM_FINDS.items():  # the others need only not raise
        yield name, answers[name], expected
    names["warn_if_flashinfer_kernels_missing"]()

    backend = Source(wheel, "vllm/v1/attention/backends/flashinfer.py").run("_MM_PREFIX")
    yield "the attention backend imports", "fast_decode_plan" in backend, True
    sampler = Source(wheel, "vllm/v1/sample/ops/topk_topp_sampler.py").run("def _flashinfer_jit_unsupported")
    yield "objection of the sampler", sampler["_flashinfer_jit_unsupported_reason"](None), None
    fusion = Source(wheel, "vllm/compilation/passes/fusion/allreduce_rms_fusion.py")
    yield "fused all-reduce", fusion.run("flashinfer_comm", "if find_spec(")["flashinfer_comm"], None
    reduce = Source(wheel, "vllm/distributed/device_communicators/flashinfer_all_reduce.py")
    yield "all-reduce", reduce.run("fi_ar_available", "try:")["fi_ar_available"], False


def _takes_any(function):
    return getattr(function, "__wrapped__", function).__code__.co_argcount > 0


def sglang_answers(wheel):
    def source(file, **mocks):
        return Source(wheel, f"sglang/srt/{file}.py", **mocks)

    device = source("utils/device", current_platform=mock.Mock(), get_bool_env_var=lambda name, default: True)
    found = {"is_flashinfer_available": device.run("def is_flashinfer_available")["is_flashinfer_available"]}
    yield "is_flashinfer_available", found["is_flashinfer_available"](), True

    common = source("utils/common", _should_skip_kernel_pkg_version_check=lambda name: False)
    common.run("def assert_pkg_version")
    start_up = ast.walk(ast.Module(source("entrypoints/engine").body, []))
    [check] = (x for x in start_up if isinstance(x, ast.Expr) and "('flashinfer_python'" in ast.unparse(x))
    yield "objection to the version", common.execute(check), None

    fusion = source("layers/flashinfer_comm_fusion", **found).run("_flashinfer_", "if is_flashinfer_available")
    yield "all-reduce is unavailable", fusion["_flashinfer_allreduce_unavailable"], True
    dispatcher = source("layers/moe/token_dispatcher/flashinfer_utils", **found).run("if ", "class ")
    yield "the MoE dispatchers import", "TorchDistributedCommBackend" in dispatcher, True
    deepep = source("layers/moe/token_dispatcher/deepep", **found).run("def _is_mnnvl_fabric_supported")
    with mock.patch.object(torch.cuda, "current_device", return_value=0):
        yield "DeepEP finds a fabric", deepep["_is_mnnvl_fabric_supported"](), False
    invariant = source("batch_invariant_ops/flashinfer_support", **found).run("def ")["flashinfer_bi_supported"]
    for kernel in "mm_bf16", "moe_bf16", "softmax":
        yield f"batch-invariant {kernel}", invariant(0, kernel), False
    delta = source("layers/attention/linear/kernels/gdn_flashinfer", is_cuda=lambda: True)
    load = delta.run("_flashinfer_", "def _get_flashinfer_gdn_kernels")["_get_flashinfer_gdn_kernels"]
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)):
        yield "gated delta rule", load()[0], True


def main(vllm_wheel, sglang_wheel):
    failures = 0
    for engine, answers in ("vLLM", vllm_answers(vllm_wheel)), ("SGLang", sglang_answers(sglang_wheel)):
        for question, answer, expected in answers:
            failures += answer != expected
            print(f"{engine}: {question}: {answer}" + f", BUT SHOULD BE {expected}" * (answer != expected))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
