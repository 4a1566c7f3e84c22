"""Routes spoken commands through two named prompts: which device is meant, and what it should do.

    python examples/route_commands.py "switch the lamp off" "play some jazz"

Each prompt is sent once and computed once. A command then costs only its own few tokens, and
`labels` makes sure that the answer is one that the program knows.
"""

import math
import sys

import blockq

DEVICES = [" lights", " music", " heating"]
ACTIONS = [" on", " off"]
EXAMPLES = [
    ("turn on the kitchen light", "lights", "on"),
    ("stop the song", "music", "off"),
    ("turn the heating up", "heating", "on"),
    ("play my favourite album", "music", "on"),
    ("switch off the bedroom lamp", "lights", "off"),
    ("start the radiator, I am cold", "heating", "on"),
    ("turn off the radio", "music", "off"),
    ("switch the boiler on", "heating", "on"),
    ("put the lamps on", "lights", "on"),
    ("turn off the radiator", "heating", "off"),
    ("turn on the stove", "heating", "on"),
    ("turn on the speakers", "music", "on"),
]
PROMPTS = {
    "device": "Name the device that each command is for: lights, music or heating.\n\n"
    + "".join(f"Command: {command}\nAnswer: {device}\n\n" for command, device, _ in EXAMPLES),
    "action": "Say whether each command turns something on or off.\n\n"
    + "".join(f"Command: {command}\nAnswer: {action}\n\n" for command, _, action in EXAMPLES),
}
COMMANDS = ["switch the desk lamp off", "play some jazz", "turn on the heater"]


def ask(client: blockq.Client, prefix: str, labels: list[str], commands: list[str]) -> list[str]:
    """For each command, the likeliest label and its share among the labels."""
    questions = [f"Command: {command}\nAnswer:" for command in commands]
    answers = []
    for result in client.map(questions, prefix=prefix, labels=labels):
        if result.scores is None:
            raise blockq.RequestFailed(result)
        best = result.scores[result.text]
        share = 1 / sum(math.exp(score - best) for score in result.scores.values())
        answers.append(f"{result.text.strip()} ({share:.0%})")
    return answers


def main(commands: list[str]) -> None:
    with blockq.local(model="HuggingFaceTB/SmolLM2-135M-Instruct") as client:
        for name, text in PROMPTS.items():
            client.add_prompt(name, text)
        devices = ask(client, "device", DEVICES, commands)
        actions = ask(client, "action", ACTIONS, commands)
    for command, device, action in zip(commands, devices, actions, strict=True):
        print(f"{command} -> {device}, {action}")


if __name__ == "__main__":
    main(sys.argv[1:] or COMMANDS)
