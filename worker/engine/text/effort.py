"""Says a request's `reasoning_effort` in the words that a template knows."""

import re
from typing import get_args

from blockq.protocol.chat import Json
from blockq.protocol.fields import Effort
from blockq.worker.engine.text.parsing.formats import HARMONY, call_formats
from blockq.worker.engine.text.parsing.thoughts import SWITCHES
from blockq.worker.engine.text.template import QUESTION, JinjaTemplate

_LEVELS: tuple[str, ...] = get_args(Effort)[1:]  # of thinking, so without "none"
_THREE = ("low", "medium", "high")


def effort_variables(template: JinjaTemplate) -> dict[str, Json]:
    """For each effort. Each family has its own names for the switch and the level."""
    known = _known_levels(template)
    found: dict[str, Json] = {
        level: dict.fromkeys(SWITCHES, True)
        | {
            "reasoning_effort": _nearest(level, known),
            "reasoning_strength": _nearest(level, _THREE),  # Muse Glimmer
            "low_effort": _nearest(level, _THREE) == "low",  # Nemotron has one of these two
            "medium_effort": _nearest(level, _THREE) != "high",
        }
        for level in _LEVELS
    }
    off: Json = dict.fromkeys(SWITCHES, False)
    off |= {"reasoning_strength": "low", "thinking_budget": 0}  # the latter is Seed's switch
    if HARMONY in call_formats(template.source):
        off["reasoning_effort"] = "low"
    elif _names(template, "none") and template.attempt([QUESTION], None, reasoning_effort="none"):
        off["reasoning_effort"] = "none"
    return found | {"none": off}


def _known_levels(template: JinjaTemplate) -> tuple[str, ...]:
    """A template may refuse another level, or take it for one that means something else."""
    if HARMONY in call_formats(template.source):
        return _THREE  # it passes on any word, but the model was trained on these
    if "reasoning_effort" not in template.source:
        return _LEVELS
    switches = dict.fromkeys(SWITCHES, True)
    prompts = {
        level: template.attempt([QUESTION], None, reasoning_effort=level, **switches)
        for level in _LEVELS
    }
    named = [level for level in _LEVELS if prompts[level] and _names(template, level)]

    def is_usual(level: str) -> bool:
        """A prompt for all other levels stands for those from medium to the next named one."""
        low, high = sorted(map(_LEVELS.index, (level, "medium")))
        taken = {"", *(prompts[each] for each in named)}
        alone = [*prompts.values()].count(prompts[level]) == 1  # the template passes it on
        return prompts[level] not in taken and (alone or not {*named} & {*_LEVELS[low : high + 1]})

    return tuple(level for level in _LEVELS if level in named or is_usual(level)) or _LEVELS


def _names(template: JinjaTemplate, level: str) -> bool:
    return bool(re.search(f"""['"]{level}['"]""", template.source))


def _nearest(level: str, known: tuple[str, ...]) -> str:
    """Of two that are as near, the higher."""
    return min(reversed(known), key=lambda each: abs(_LEVELS.index(each) - _LEVELS.index(level)))
