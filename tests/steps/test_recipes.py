"""Reading a recipe, and refusing a wrong one before any work."""

from pathlib import Path

import pytest

from blockq import InvalidRequest

KIND = '[[step]]\ncolumn = "kind"\ntemplate = "{text}"\nlabels = ["bad", "good"]\n'
ORDER = f'{KIND}[[step]]\ncolumn = "order"\n'
ASKED = f'{ORDER}template = "{{text}}"\n'
ENUM = 'json_schema = { properties = { size = { enum = ["S", "M"] } } }\nspread = true\n'


@pytest.fixture(autouse=True)
def table(own_surroundings):
    Path("a.csv").write_text("text,label\nbad,bad\n")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (f"{ASKED}lables = []", "step 'order': unknown key 'lables'; did you mean 'labels'?"),
        (f'{ORDER}template = "{{knid}}"', "step 'order': a.csv lacks a column"),
        (f'{ORDER}template = "{{order}}"', "step 'order': a.csv lacks a column"),
        (
            ASKED.replace("{text}", "{order}", 1),
            "step 'kind': it uses 'order', which is the column",
        ),
        (KIND * 2, "step 'kind': an earlier step has the same column"),
        (KIND.replace("kind", "label"), "step 'label': the answer's column cannot be named"),
        (f'{KIND}[[step]]\ntemplate = "{{text}}"', "step 2: it needs a 'column'"),
        (ORDER, "step 'order': a.csv has no 'prompt'"),
        (f'{ASKED}when = {{ kind = "Bad" }}', "step 'order': when wants 'kind' to be 'Bad', which"),
        (f'{ASKED}when = {{ knid = "bad" }}', "step 'order': when names 'knid', which a.csv lacks"),
        (f"{ASKED}when = {{ kind = [] }}", "step 'order': 'when' needs a value for 'kind'"),
        (f'{ASKED}when = "kind == 1"', "step 'order': 'when' must be columns with their values"),
        (f'{ASKED}{ENUM}{KIND.replace("kind", "c")}when.size = "L"', "it can be 'S', 'M'"),
        (f"{ASKED}check = '('", "step 'order': the check '(' is no regular expression"),
        (f'{ASKED}check = "\\d"', "put a pattern into single quotes"),
        (f'{ASKED}check = "\\bword\\b"', "step 'order': the check '\\x08word\\x08' holds"),
        (f"{ASKED}tries = 0", "step 'order': 'tries' must be a whole number"),
        (f"{ASKED}max_tokens = -1", "step 'order': field 'max_tokens'"),
        (f"{ASKED}vote = true", "step 'order': a vote needs several variants"),
        (f"{KIND}explode = true", "step 'kind': explode needs several variants"),
        (f'{ASKED}gold = "lable"', "step 'order': gold names 'lable', which a.csv lacks"),
        (f'{ASKED}image = "{{kind}}"', "step 'order': an image cannot be named by an answer"),
        (
            f'{ASKED}model = "absent"',
            "step 'order': field 'model' is 'absent', which is not served",
        ),
        (f'{ASKED}json_schema = "absent.json"', "step 'order': "),
        (f"{ASKED}limit = 3", "step 'order': 'limit' is for the whole run"),
        (f"{ASKED}[[step", "r.toml is not valid TOML"),
        (f"{ASKED}n =\xa02", "(at line 8, column 4), in 'n =\\xa02'"),
        (KIND.replace("[[step]]", "[step]"), "each opens with the line [[step]]"),
        (KIND.replace("step", "steps"), "'steps' is outside any step"),
    ],
)
def test_mistake_stops_the_run_before_any_work_and_names_the_step(blockq, request, recipe, message):
    if "absent" in message:  # only a worker can say what is served
        request.getfixturevalue("engine")
    Path("r.toml").write_text(recipe)
    outcome = blockq("run", "a.csv", "--steps", "r.toml", "-o", "out.csv")
    assert (outcome.status, Path("out.csv").exists()) == (2, False) and message in outcome.err


def test_mistake_in_python_is_an_invalid_request(client):
    steps = [{"column": "a", "template": "{text}"}, {"column": "b", "template": "{c}"}]
    with pytest.raises(InvalidRequest, match=r"step 'b': .* needs 'c': .* earlier steps give 'a'"):
        client.table([{"text": "x"}], steps=steps)
    with pytest.raises(InvalidRequest, match="'template' belongs into one of the steps"):
        client.table([{"text": "x"}], "{text}", steps=steps)
    with pytest.raises(InvalidRequest, match=r"step 'a': .* must take the answer and the row"):
        client.table([{"text": "x"}], steps=[steps[0] | {"check": lambda: True}])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_recipe_from_windows_finds_the_files_beside_it(blockq, engine, encoding):
    Path("r").mkdir()
    Path("r/ask.txt").write_text("é {kind}\n")
    Path("r/any.json").write_text('{"type": "string"}')
    recipe = f'{ORDER}template = "@ask.txt"\njson_schema = "any.json"\nsystem = """a\nb"""'
    Path("r/r.toml").write_text(recipe, encoding, newline="\r\n")
    outcome = blockq("run", "a.csv", "--steps", "r/r.toml")
    assert (outcome.rows[0]["order"], outcome.status) == ("é bad", 0)
    request = engine.requests[1]
    assert (request.json_schema, request.messages[0]["content"]) == ({"type": "string"}, "a\nb")


def test_gold_beside_a_recipe_is_for_its_last_step(blockq, engine):
    Path("r.toml").write_text(f'{ORDER}template = "not {{kind}}"')
    outcome = blockq("run", "a.csv", "--steps", "r.toml", "--gold", "label")
    assert "0 of 1 agree with 'label'" in outcome.err


def test_run_without_a_queue_loads_the_models_of_its_steps(command):
    Path("r.toml").write_text(
        '[[step]]\ncolumn = "a"\ntemplate = "{text}"\nmodel = "blockq:echo/a"\n'
        '[[step]]\ncolumn = "b"\ntemplate = "{a}!"\nmodel = "blockq:echo/b"\n'
    )
    assert command("run", "a.csv", "--steps", "r.toml").rows[0]["b"] == "bad!"
