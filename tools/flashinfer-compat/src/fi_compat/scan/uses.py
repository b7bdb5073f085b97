"""Finds the places where a program's source uses `flashinfer`."""

import ast
import builtins
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

WRAPPER = "<wrapper>"  # stands for a variable that holds one of the wrappers which its file uses
_WRAPPER_METHODS = ("plan", "begin_forward", "run", "run_return_lse", "forward", "forward_return_lse")
_IMPORTER = re.compile(r"import\w*$")
Aliases = dict[str, str]
Errors = tuple[type, ...]
_LOOKUP_ERRORS = ModuleNotFoundError, ImportError, AttributeError


@dataclass(frozen=True)
class Use:
    file: str
    line: int
    name: str
    through: str = "flashinfer"  # what an earlier use must have found, for this one to be reached
    has_fallback: bool = False  # under a handler for the error that its absence raises, or only for type checkers
    at_import: bool = False
    positionals: int = 0
    keywords: tuple[str, ...] = ()


def read_sources(path: Path) -> dict[str, str]:
    """The Python files of a folder or a wheel that mention FlashInfer, by their paths in it."""
    if path.is_dir():
        base = path.parent if (path / "__init__.py").exists() else path
        files = {file.relative_to(base).as_posix(): file.read_bytes() for file in path.rglob("*.py")}
    else:
        with zipfile.ZipFile(path) as wheel:
            files = {name: wheel.read(name) for name in wheel.namelist() if name.endswith(".py")}
    return {name: text.decode(errors="replace") for name, text in sorted(files.items()) if b"flashinfer" in text}


def _is_ours(name: str) -> bool:
    return re.fullmatch(r"flashinfer(\.\w+)*", name) is not None


def _survives(node: ast.Try, error: type) -> bool:
    for handler in node.handlers:
        names = re.findall(r"\w+", ast.unparse(handler.type)) if handler.type else ["Exception"]
        if any(getattr(builtins, name, None) in error.__mro__ for name in names):
            return not isinstance(handler.body[-1], ast.Raise)
    return False


@dataclass
class _Finder:
    """Walks one file in order, following what its variables stand for."""

    file: str
    exported: dict[str, Aliases]  # by the engine's other modules
    uses: list[Use] = field(default_factory=list)
    shared: Aliases = field(default_factory=dict)  # attributes, such as `self.kernel`
    keys: dict[str, list[str]] = field(default_factory=dict)  # of dictionaries, which may be passed with `**`

    def meaning(self, node: ast.expr, aliases: Aliases) -> tuple[str, str] | None:
        """The dotted name that `node` stands for, and that of the variable with which it starts."""
        if isinstance(node, ast.Name):
            return (aliases[node.id],) * 2 if node.id in aliases else None
        if isinstance(node, ast.Attribute):
            if shared := self.shared.get(ast.unparse(node)):
                return shared, shared
            parent = self.meaning(node.value, aliases)
            return parent and (f"{parent[0]}.{node.attr}", parent[1])
        if isinstance(node, ast.Call):  # an import by strings, as in `lazy_import("flashinfer.gemm", "mm_bf16")`
            words = [x.value for x in node.args if isinstance(x, ast.Constant) and isinstance(x.value, str)]
            if words and _is_ours(name := ".".join(words)) and _IMPORTER.search(ast.unparse(node.func)):
                return name, "flashinfer"
        return None

    def walk(self, node: ast.AST, aliases: Aliases, handled: Errors, at_import: bool) -> None:
        def add(error: type, name: str, through: str = "flashinfer", call: ast.Call | None = None) -> None:
            given = (0, ()) if call is None else (len(call.args), tuple(self.keywords(call)))
            line, is_eager = getattr(node, "lineno", 0), at_import and not isinstance(node, ast.Call)
            self.uses.append(Use(self.file, line, name, through, error in handled, is_eager, *given))

        children: list[ast.AST] = list(ast.iter_child_nodes(node))
        match node:
            case ast.Import():
                for item in node.names:
                    self.share(item.name, item.asname or item.name)
                for item in (x for x in node.names if _is_ours(x.name)):
                    aliases[item.asname or "flashinfer"] = item.name if item.asname else "flashinfer"
                    add(ModuleNotFoundError, item.name)
            case ast.ImportFrom(module=str(module), level=0):
                for item in node.names:
                    if _is_ours(module) and item.name != "*":
                        aliases[item.asname or item.name] = f"{module}.{item.name}"
                        add(ImportError, f"{module}.{item.name}")
                    elif name := self.exported.get(module, {}).get(item.name):
                        aliases[item.asname or item.name] = name
                    else:
                        self.share(f"{module}.{item.name}", item.asname or item.name)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                own = {x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)}
                aliases = {alias: name for alias, name in aliases.items() if alias not in own}
                handled, at_import, self.keys = (), False, {}
            case ast.Try():
                inside = tuple(x for x in _LOOKUP_ERRORS if x in handled or _survives(node, x))
                for child in node.body:
                    self.walk(child, aliases, inside, at_import)
                children = children[len(node.body) :]
            case ast.If() if ast.unparse(node.test).endswith("TYPE_CHECKING"):
                for child in node.body:
                    self.walk(child, aliases, _LOOKUP_ERRORS, at_import)
                children = list(node.orelse)
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                self.assign(target, value, aliases, at_import)
            case ast.Call(func=function):
                if found := self.meaning(function, aliases):
                    add(AttributeError, *found, node)
                    children.remove(function)
                elif found := self.meaning(node, aliases):
                    add(ModuleNotFoundError, found[0])
                elif self.is_on_wrapper(function) and function.attr in _WRAPPER_METHODS:  # type: ignore[attr-defined]
                    add(AttributeError, f"{WRAPPER}.{function.attr}", WRAPPER, node)  # type: ignore[attr-defined]
            case ast.Attribute(ctx=ast.Load()):
                if found := self.meaning(node, aliases):
                    return add(AttributeError, *found)
                if self.is_on_wrapper(node) and node.attr.startswith("_"):
                    add(AttributeError, f"{WRAPPER}.{node.attr}", WRAPPER)
        for part in children:
            self.walk(part, aliases, handled, at_import)

    def share(self, module: str, alias: str) -> None:
        self.shared.update({f"{alias}.{key}": name for key, name in self.exported.get(module, {}).items()})

    def is_on_wrapper(self, node: ast.expr) -> bool:
        """Types are not followed. Engines call these variables wrappers."""
        return isinstance(node, ast.Attribute) and "wrapper" in ast.unparse(node.value).split(".")[-1].lower()

    def assign(self, target: ast.expr, value: ast.expr, aliases: Aliases, at_import: bool) -> None:
        match target, value:
            case ast.Name(id=name), ast.Dict(keys=keys):
                self.keys[name] = [str(key.value) for key in keys if isinstance(key, ast.Constant)]
            case ast.Name(id=name), ast.Call(func=ast.Name(id="dict")):
                self.keys[name] = list(self.keywords(value))
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=str(key))), _:
                self.keys.setdefault(name, []).append(key)
        found = self.meaning(value, aliases)
        if found and isinstance(target, ast.Name | ast.Attribute):
            (aliases if isinstance(target, ast.Name) else self.shared)[ast.unparse(target)] = found[0]
        elif isinstance(target, ast.Name) and not at_import and not isinstance(value, ast.Constant):
            aliases.pop(target.id, None)  # a local variable that shares an import's name

    def keywords(self, call: ast.Call) -> Iterator[str]:
        for keyword in call.keywords:
            yield from [keyword.arg] if keyword.arg else self.keys.get(ast.unparse(keyword.value), [])


def find_uses(sources: dict[str, str]) -> list[Use]:
    trees = {file: ast.parse(text, file) for file, text in sources.items()}
    exported: dict[str, Aliases] = {}
    for _ in range(2):  # the first pass learns which names the engine's modules pass on to each other
        uses: list[Use] = []
        for file, tree in trees.items():
            finder, aliases = _Finder(file, exported, uses), Aliases()
            finder.walk(tree, aliases, (), True)
            exported[file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")] = aliases
    return uses
