"""Loads the Lua scripts. Each is one atomic transition, and starts with lua/common.lua."""

import hashlib
from importlib.resources import files

from blockq.store.keys import FIXED

_LUA = files("blockq.store") / "lua"
_NAMES = ", ".join(f'["{name}"] = KEYS[{index}]' for index, name in enumerate(FIXED, 1))
_PRELUDE = f"local K, FIXED = {{{_NAMES}}}, {len(FIXED)}\n{(_LUA / 'common.lua').read_text()}"


class Script:
    def __init__(self, name: str) -> None:
        body = (_LUA / f"{name}.lua").read_text()
        self.source = f"{_PRELUDE}\nlocal function main()\n{body}\nend\nreturn tallied(main())"
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()
