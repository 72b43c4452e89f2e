"""Renews the tables in docs/reference/hooks.md: `python -m tests.harness.hooks_page`."""

import itertools

from hvdtrain.backend import compatibility
from hvdtrain.backend.declarations import Hook, Scope
from tests.harness.processes import ROOT

PATH = ROOT / "docs/reference/hooks.md"
_MARK = "<!-- The rest is written by `python -m tests.harness.hooks_page`. -->\n"


def renewed():
    lines = [PATH.read_text().partition(_MARK)[0] + _MARK.rstrip()]
    hooks = [entry for entry in compatibility.declared_in(*compatibility.TABLES) if isinstance(entry, Hook)]
    for scope in Scope:
        lines += ["", f"## {scope.value[0].upper()}{scope.value[1:]}", "", "| replaced | why |", "| --- | --- |"]
        in_scope = (hook for hook in hooks if hook.scope is scope)
        for reason, group in itertools.groupby(in_scope, lambda hook: hook.reason):
            names = dict.fromkeys(f"`{_short_name(hook)}`" for hook in group)
            lines.append(f"| {', '.join(names)} | {reason} |")
    return "\n".join([*lines, ""])


def _short_name(hook):
    module, _, name = hook.path.partition(":")
    return name if "." in name or "." not in module else f"{module.rpartition('.')[2]}.{name}"


if __name__ == "__main__":
    PATH.write_text(renewed())
