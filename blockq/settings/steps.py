"""Flags of `blockq run` for steps, checks and the shape of answers."""

from blockq.settings.declare import Settings, setting


class StepSettings(Settings):
    steps: str | None = setting(None, "a TOML file with a `[[step]]` for each question of a row")
    check: str | None = setting(None, "a regular expression that must be found in the answer")
    tries: int | None = setting(
        None, "times to ask until an answer is of use; by default 3 with a check, else 1", minimum=1
    )
    explode: bool = setting(False, "a row for each variant of `--n`, or each item of a JSON array")
    vote: bool = setting(False, "the commonest of the `--n` variants is the answer")
    gold: str | None = setting(None, "column of right answers, with which the summary compares")
