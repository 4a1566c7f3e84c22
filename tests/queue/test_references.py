import pytest

from blockq.protocol.references import inlined, target

TEXT = {"type": "string"}
ROOT = {"$defs": {"a/b ~": TEXT}, "anyOf": [{}, TEXT], "minimum": 1}


@pytest.mark.parametrize(
    ("reference", "expected"), [("#", ROOT), ("#/$defs/a~1b%20~0", TEXT), ("#/anyOf/1", TEXT)]
)
def test_pointer_is_followed(reference, expected):
    assert target(ROOT, {"$ref": reference}) is expected


@pytest.mark.parametrize(
    "reference",
    ["#/$defs/none", "#/anyOf/2", "#/anyOf/x", "#/minimum/x", "#name", "other.json#/anyOf/1", 3],
)
def test_reference_that_leads_nowhere_or_outside_has_no_target(reference):
    assert target(ROOT, {"$ref": reference}) is None


def test_definitions_are_inlined_but_not_within_themselves():
    node = {"properties": {"next": {"$ref": "#/$defs/Node"}}}
    properties = {"definitions": {"$ref": "#/$defs/Node", "title": "First"}}
    assert inlined({"$defs": {"Node": node}, "properties": properties}) == {
        "$defs": {"Node": node},
        "properties": {"definitions": node | {"title": "First"}},
    }


def test_inlining_of_definitions_that_double_is_bounded():
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    assert len(str(inlined({"$defs": levels, "$ref": "#/$defs/0"}))) < 20_000
