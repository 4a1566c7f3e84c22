"""Settings of `blockq job`."""

from blockq.protocol.fields import Priority
from blockq.settings.declare import Settings, setting


class ControlSettings(Settings):
    json: bool = setting(False, "print one line of JSON instead of text")
    tenant: str | None = setting(None, "only this tenant's jobs; by default those of all")
    priority: Priority | None = setting(None, "for `set`: that of all its unfinished rows")
    deadline: str | None = setting(None, "for `set`: `07:00`, `2031-05-01`, `90m`, or `none`")
    timeout: float | None = setting(None, "for `wait`: seconds; by default no limit", minimum=0)
    partial: bool = setting(False, "for `get`: write what has finished so far")
