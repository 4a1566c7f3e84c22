"""Which model a request gets."""

import pytest
from msgspec.structs import replace

from blockq.protocol.catalog import Catalog, ServedModel
from blockq.protocol.errors import InvalidRequest, SetupError
from blockq.protocol.request import parse_request
from blockq.store.keys import Keys, extra_partition

CHAT, OTHER = ServedModel("x/chat", ("generate",)), ServedModel("x/other", ("generate",))
TUNED = ServedModel("x/tuned", ("generate",), ("legal",))
EMBEDDER, LARGER = ServedModel("x/embedder", ("embed",)), ServedModel("y/embedder", ("embed",))
LOADING = ServedModel("x/loading")


def aliased(model, *aliases):
    return replace(model, aliases=aliases)


def route(models, **fields):
    first, *others = models
    catalog = Catalog({each.name: each for each in others} | ({"": first} if first else {}))
    return catalog.route(parse_request(fields if "embed" in fields else {"prompt": "-", **fields}))


@pytest.mark.parametrize(
    ("models", "fields", "partition", "adapter"),
    [
        ([CHAT, OTHER], {}, "", None),
        ([CHAT, OTHER], {"model": "x/other"}, "x/other", None),
        ([CHAT, OTHER], {"model": "Other"}, "x/other", None),
        ([CHAT, TUNED], {"model": "legal"}, "x/tuned", "legal"),
        ([aliased(CHAT, "*"), aliased(EMBEDDER, "*")], {"model": "gpt-4"}, "", None),
        ([aliased(CHAT, "*"), aliased(OTHER, "*")], {"model": "gpt-4"}, "", None),
        ([aliased(CHAT, "*"), aliased(OTHER, "gpt-4")], {"model": "gpt-4"}, "x/other", None),
        ([aliased(CHAT, "*"), OTHER], {"model": "other"}, "x/other", None),
        ([aliased(CHAT, "other"), OTHER], {"model": "other"}, "", None),
        ([aliased(CHAT, "legal"), TUNED], {"model": "legal"}, "x/tuned", "legal"),
        ([aliased(TUNED, "*")], {"model": "gpt-4"}, "", None),
        ([None, aliased(OTHER, "gpt-4")], {"model": "gpt-4"}, "x/other", None),
        ([None, aliased(OTHER, "*")], {"model": "x/chat"}, "", "x/chat"),
        ([CHAT, EMBEDDER], {"embed": "-"}, "x/embedder", None),
        (
            [aliased(CHAT, "ada"), aliased(EMBEDDER, "ada")],
            {"embed": "-", "model": "ada"},
            "x/embedder",
            None,
        ),
        ([EMBEDDER, CHAT], {}, "x/chat", None),
        ([EMBEDDER, LARGER], {"embed": "-"}, "", None),
        ([CHAT, LOADING], {"model": "x/loading"}, "x/loading", None),
        ([CHAT, LOADING], {"embed": "-"}, "x/loading", None),
        ([None, OTHER], {"model": "x/chat"}, "", "x/chat"),
        ([None, OTHER], {}, "", None),
    ],
)
def test_request_finds_its_model(models, fields, partition, adapter):
    found = route(models, **fields)
    assert (found.partition, found.adapter) == (partition, adapter)


@pytest.mark.parametrize(
    ("models", "fields", "code", "words"),
    [
        ([CHAT, OTHER], {"model": "gpt-4"}, "model_not_found", "'x/chat', 'x/other'"),
        ([CHAT], {"model": "legal"}, "model_not_found", "--alias"),
        ([aliased(CHAT, "gpt-4")], {"model": "gpt-5"}, "model_not_found", "'x/chat', 'gpt-4'"),
        ([CHAT, EMBEDDER], {"embed": "-", "model": "ada"}, "model_not_found", "'x/embedder'"),
        ([aliased(CHAT, "*"), EMBEDDER], {"embed": "-", "model": "a"}, "unsupported", "x/embedder"),
        (
            [CHAT, aliased(EMBEDDER, "ada"), aliased(LARGER, "ada")],
            {"embed": "-", "model": "ada"},
            "invalid_request",
            "does not choose among",
        ),
        ([TUNED], {"model": "legl"}, "model_not_found", "'x/tuned', 'legal'"),
        (
            [EMBEDDER, LARGER],
            {"embed": "-", "model": "embedder"},
            "model_not_found",
            "'y/embedder'",
        ),
        ([CHAT, EMBEDDER, LARGER], {"embed": "-"}, "invalid_request", "is needed, to choose"),
        ([CHAT, EMBEDDER], {"model": "x/embedder"}, "unsupported", "Set 'model' to 'x/chat'"),
        ([CHAT, EMBEDDER], {"embed": "-", "model": "x/chat"}, "unsupported", "cannot embed"),
        ([CHAT, OTHER], {"embed": "-"}, "unsupported", "Serve one that can"),
    ],
)
def test_request_that_no_model_fits_is_told_why(models, fields, code, words):
    with pytest.raises(InvalidRequest) as caught:
        route(models, **fields)
    assert caught.value.error_code == code and words in str(caught.value)


def test_any_name_of_a_model_makes_keys_of_its_own_on_the_queues_node():
    names = ["a b", "a_b", "a@b", "{a}", "a#b", "ä", "/" + "x" * 300, "/" + "x" * 301]
    keys, partitions = Keys("q"), list(map(extra_partition, names))
    assert len({keys.of(each, "lanes") for each in partitions} | {keys["lanes"]}) == len(names) + 1
    assert all(key.startswith(b"blockq:{q}:") for each in partitions for key in keys.fixed(each))
    with pytest.raises(SetupError):
        Keys("q#a")


def test_keys_are_where_stored_queues_have_them():
    keys = Keys("q")
    assert keys.of("", "lanes") == "blockq:{q}:lanes"
    assert keys.of("x/chat", "lanes") == "blockq:{q}:model:x/chat:lanes"
    assert keys.of("x/chat", "records") == "blockq:{q}:records"
