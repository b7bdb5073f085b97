"""Triton: a spec becomes a cubin and the C source of its launcher. Only build workers import this."""

import importlib
import re
from pathlib import Path
from typing import Any

import jinja2
import triton
import tvm_ffi.libinfo
from triton.backends.compiler import GPUTarget

from fi_core.jit.spec import LONG, Spec, View
from fi_core.kernels import parts

VERSION = f"triton {triton.__version__}"
_FREE_SIZES = {None: "i32", LONG: "i64"}
# Triton's name, bits and DLPack's type code.
_DTYPES = {
    "bool": ("u1", 8, "kDLBool"),
    "uint8": ("u8", 8, "kDLUInt"),
    "int16": ("i16", 16, "kDLInt"),
    "int32": ("i32", 32, "kDLInt"),
    "int64": ("i64", 64, "kDLInt"),
    "float8_e4m3fn": ("fp8e4nv", 8, "kDLFloat8_e4m3fn"),
    "float8_e5m2": ("fp8e5", 8, "kDLFloat8_e5m2"),
    "float16": ("fp16", 16, "kDLFloat"),
    "bfloat16": ("bf16", 16, "kDLBfloat"),
    "float32": ("fp32", 32, "kDLFloat"),
}


def _source(spec: Spec) -> Any:
    """Triton addresses the parts of a tuple argument by path: (argument, field, axis)."""
    kernel = getattr(importlib.import_module(spec.module), spec.name)
    if kernel.arg_names[: len(spec.arguments)] != list(spec.arguments):
        raise TypeError(f"{spec.name} takes {kernel.arg_names}, but its spec gives {list(spec.arguments)}")
    signature: dict[str, Any] = dict.fromkeys(kernel.arg_names, "constexpr")
    constants: dict[tuple[int, ...], Any] = {(kernel.arg_names.index(n),): x for n, x in spec.constants.items()}
    multiples: dict[tuple[int, ...], int] = {}
    for index, (name, kind) in enumerate(spec.arguments.items()):
        if kind is None:
            constants[index,] = None
        elif isinstance(kind, View):
            is_emulated = kind.dtype == "float8_e4m3fn" and spec.arch < 89  # see kernels/formats.py
            element, bits, _ = _DTYPES["uint8" if is_emulated else kind.dtype]
            strides = ["i64"] * len(kind.shape)
            constants |= {(index, 1, axis): size for axis, size in enumerate(kind.shape) if size not in _FREE_SIZES}
            if kind.aligned:
                strides[-1], constants[index, 2, len(strides) - 1] = "constexpr", 1
                multiples |= {(index, 0): 16} | {(index, 2, axis): 128 // bits for axis in range(len(strides) - 1)}
            sizes = tuple(_FREE_SIZES.get(size, "constexpr") for size in kind.shape)
            signature[name] = parts.Tensor(f"*{element}", sizes, tuple(strides))
        else:
            signature[name] = _DTYPES[kind][0]
    attributes = {path: [["tt.divisibility", multiple]] for path, multiple in multiples.items()}
    return triton.compiler.ASTSource(kernel, signature, constants, attributes)


def compile_kernel(spec: Spec, cubin: Path) -> tuple[list[str], int | None]:
    """Write the machine code to `cubin`. Returns the C compiler's inputs, and a block's shared bytes if known."""
    parts.ARCH = triton.language.constexpr(spec.arch)
    triton.knobs.cache.dir = str(Path("triton").absolute())
    options = {"enable_fp_fusion": True, **spec.options}
    compiled = triton.compile(_source(spec), target=GPUTarget("cuda", spec.arch, 32), options=options)
    if compiled.metadata.global_scratch_size or compiled.metadata.num_ctas > 1:
        raise TypeError(f"{spec.name} needs Triton's global scratch or clusters, which the launcher does not supply")
    cubin.write_bytes(compiled.asm["cubin"])

    template = jinja2.Template(Path(__file__).with_name("launcher.c.j2").read_text(), undefined=jinja2.StrictUndefined)
    ptx = compiled.asm["ptx"]
    launcher = template.render(
        spec=spec,
        dtypes=_DTYPES,
        free_sizes=_FREE_SIZES,
        cubin=cubin,
        compiled=compiled.metadata,
        parameter_count=len(re.findall(rf"^\s*\.param .*{compiled.metadata.name}_param_", ptx, re.MULTILINE)),
        starts_early="griddepcontrol.wait" in ptx,
    )
    Path("launcher.c").write_text(launcher)
    cuda_headers = Path(triton.__file__).parent / "backends/nvidia/include"
    includes = [f"-I{path}" for path in (*tvm_ffi.libinfo.include_paths(), cuda_headers)]
    return ["launcher.c", *includes], compiled.metadata.shared
