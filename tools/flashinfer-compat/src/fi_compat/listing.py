"""The tables of docs/migration.md."""

from fi_compat.scan.excuses import read_excuses
from fi_compat.table import DECLINED, EXPORTS, JIT, PLACEHOLDERS, TUNING, WRAPPERS

_NOTES = {
    PLACEHOLDERS: "**Not offered**: imports, and raises `NotImplementedError` when called",
    DECLINED: "Answers no",
    TUNING: "Tunes nothing",
    JIT: "Only for engines' probes",
    WRAPPERS: "fi-attention",
    "fi_compat.mla": "fi-attention",
    "fi_compat.delta_rule": "fi-attention",
    "fi_compat.sampling": "fi-core",
}


def _served_by(source: str) -> str:
    package = source.partition(".")[0]
    return _NOTES.get(source) or ("This distribution" if package == "fi_compat" else package.replace("_", "-"))


def tables() -> str:
    rows: dict[tuple[str, str], list[str]] = {}  # submodules that hold the same names share a row
    for module, sources in sorted(EXPORTS.items())[1:]:
        for server in dict.fromkeys(map(_served_by, sources.values())):
            names = ", ".join(f"`{name}`" for name in sorted(sources) if _served_by(sources[name]) == server)
            rows.setdefault((names, server), []).append(f"`{module.removeprefix('flashinfer.')}`")
    lines = ["| Submodule | Names | Served by |", "|---|---|---|"]
    lines += [f"| {', '.join(modules)} | {names} | {server} |" for (names, server), modules in rows.items()]
    lines += ["", "| What vLLM or SGLang uses, and is not offered | Can Hopper reach it? |", "|---|---|"]
    lines += [f"| {x.why} | {'Yes' if x.reached else 'No'} |" for x in read_excuses()]
    return "\n".join(lines)
