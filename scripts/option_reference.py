"""Prints docs/options.md, from the `--help` of the program that $GLOAM names.

GLOAM=build/gloam ~/.cache/gloam/venv/bin/python scripts/option_reference.py > docs/options.md
"""

import os
import re
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

INTRODUCTION = """\
# Options

To look up an option, search this page, or ask a command for its own:

```sh
gloam train --help
```

Every option is also a key of a [YAML recipe](training.md#recipes). If you know an option by another trainer's name,
see [Moving over](moving-over.md). `scripts/option_reference.py` generates this page from the program's help, so
change the option table in `src/cli` and not this file.
"""


class Option(NamedTuple):
    section: str
    usage: str  # Such as `--[no-]shuffle` or `--seed N`.
    meaning: str

    @property
    def name(self) -> str:
        return self.usage.split()[0].replace("[no-]", "")


def help_text(*command: str) -> str:
    program = shlex.split(os.environ.get("GLOAM", "gloam"))
    return subprocess.run([*program, *command, "--help"], capture_output=True, text=True, check=True).stdout


def entries(text: str) -> Iterator[tuple[str, str, str]]:
    """The section, the term and the description of each indented entry, which may go on over deeper lines."""
    for section, body in re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.MULTILINE):
        for entry in re.split(r"\n(?=  \S)", body):
            term, *lines = re.split(r"\s{2,}", entry.strip())
            yield section, term, " ".join(lines)


def commands() -> dict[str, str]:
    return {name: summary for _, name, summary in entries(help_text())}


def options_of(command: str) -> list[Option]:
    return [Option(*entry) for entry in entries(help_text(command))]


def code(text: str) -> str:
    return "`" + text.replace("|", r"\|") + "`"


def prose(text: str) -> str:
    escaped = re.sub(r"[|<*$]", r"\\\g<0>", text)
    return re.sub(r"--[a-z][a-z0-9-]*", r"`\g<0>`", escaped)


def row(variants: dict[tuple[str, str], list[str]], every_command: list[str]) -> str:
    """An option whose value or meaning depends on the command has a line for each of its variants."""
    takers = [command for command in every_command if any(command in each for each in variants.values())]
    usages = dict.fromkeys(code(usage) for usage, _ in variants)
    meanings = [
        prose(meaning) if len(variants) == 1 else f"**{', '.join(own)}:** {prose(meaning)}"
        for (_, meaning), own in variants.items()
    ]
    return f"| {'<br>'.join(usages)} | {'<br>'.join(meanings)} | {', '.join(takers)} |"


def page() -> str:
    summaries = commands()
    sections: dict[str, list[str]] = defaultdict(list)
    variants: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for command in summaries:
        for option in options_of(command):
            if option.name not in variants:
                sections[option.section].append(option.name)
            variants[option.name][option.usage, option.meaning].append(command)

    lines = [INTRODUCTION, "## Commands", "", "| command | job |", "| --- | --- |"]
    lines += [f"| {code(name)} | {prose(summary)} |" for name, summary in summaries.items()]
    for section, names in sections.items():
        lines += ["", f"## {section}", "", "| option | meaning | commands |", "| --- | --- | --- |"]
        lines += [row(variants[name], list(summaries)) for name in names]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
