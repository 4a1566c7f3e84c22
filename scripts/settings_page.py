"""Writes docs/settings.md from the declarations in blockq.settings. `make docs` runs it."""

import sys
from collections import defaultdict
from pathlib import Path

from blockq.cli import COMMANDS, load
from blockq.cli.parser import shown_default, title, values
from blockq.settings.commands import RequestSettings
from blockq.settings.variables import flag, variable

OPENING = """\
# Settings

<!-- Made by `make docs` from blockq/settings/. Edit the declarations, not this page. -->

Each setting is a flag and an environment variable, so these two do the same:

```text
blockq run rows.csv --limit 10
BLOCKQ_LIMIT=10 blockq run rows.csv
```

Most runs need only `--model` ([Engine](#engine)), `--template` ([Input](#input)) and `--output`
([Output](#output)). `blockq COMMAND --help` lists the settings of one command.

The flag wins, and an empty variable counts as not set. A switch also has a `--no-` form; its
variable takes `1`, `true`, `yes` or `on`, and `0`, `false`, `no` or `off`. Other users of a machine
can read a command line, so give a setting marked *secret* by its variable.
"""
REQUEST = """\
Each [field of a request](requests.md) but `encoding_format` is a setting: `max_tokens` is
`--max-tokens` and `BLOCKQ_MAX_TOKENS`. `--json-schema` and `--tools` also take the name of a file.
`blockq bench` takes all but the prompt, `id`, `prefix`, `metadata` and `webhook`. `BLOCKQ_MODEL`
is only the model to load, and does not set a request's `model`.
"""


def page() -> str:
    users = defaultdict(dict)  # for each group, the commands that take each of its settings
    for command in COMMANDS:
        for group, declared in load(command)[1].settings.items():
            for setting in declared:
                users[group].setdefault(setting, []).append(command)
    return "\n".join([OPENING, *(section(*item) for item in users.items())])


def section(group, users) -> str:
    usual = min(users.values(), key=len)
    names = "every command" if usual == list(COMMANDS) else quoted(usual)
    lines = [f"## {title(group)}", "", f"For {names}.", ""]
    if group is RequestSettings:
        return "\n".join(
            [lines[0], "", f"For {quoted(max(users.values(), key=len))}.", "", REQUEST]
        )
    lines += ["| flag | variable | default | meaning |", "| --- | --- | --- | --- |"]
    for setting, commands in users.items():
        meaning = setting.metadata["help"] + (" (*secret*)" if setting.metadata["secret"] else "")
        if others := [command for command in commands if command not in usual]:
            meaning += f"; also for {quoted(others)}"
        default = shown_default(setting)
        cells = [
            quoted([f"{flag(setting.name)} {values(setting)}".strip()]),
            quoted([variable(setting.name)]),
            quoted([default] if default else []),
            meaning,
        ]
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join([*lines, ""])


def quoted(words) -> str:
    return ", ".join(f"`{word}`" for word in words)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
