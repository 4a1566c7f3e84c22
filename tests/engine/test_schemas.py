import ipaddress
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLParserLimits
from transformers import AutoTokenizer

from blockq.protocol.errors import InvalidRequest
from blockq.protocol.request import Request
from blockq.worker.engine.schemas import grammar as grammar_module
from blockq.worker.engine.schemas.grammar import GrammarCompiler
from blockq.worker.engine.schemas.unique import check_unique_items
from tests.engine.driving import one

END = 2
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    purrs: bool


class Pack(pydantic.BaseModel):
    kind: Literal["pack", "herd"] = "pack"
    members: list[Annotated["Cat | Pack", pydantic.Field(discriminator="kind")]]


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def chain(links):
    definitions = {f"d{at}": record(a={"$ref": f"#/$defs/d{at + 1}"}) for at in range(links)}
    return {"$defs": {**definitions, f"d{links}": {"type": "integer"}}, "$ref": "#/$defs/d0"}


@pytest.fixture(scope="module")
def tokenizer(llama):
    return AutoTokenizer.from_pretrained(llama)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    with closing(GrammarCompiler(tokenizer, len(tokenizer), frozenset([END]))) as compiler:
        yield compiler


@pytest.fixture(scope="module")
def values(compiler, tokenizer):
    """The texts that random walks through a schema's grammar end in."""
    weights = np.ones(len(tokenizer))
    weights[tokenizer.encode('"]}@.')] = weights[END] = 40

    def walks(schema, count=12):
        rng, start = np.random.default_rng(0), compiler.compile(Request(json_schema=schema))
        for _ in range(count):
            grammar, tokens = start.copy(), []
            while len(tokens) < 300:
                chances = (
                    weights * np.unpackbits(grammar.allowed(), bitorder="little")[: len(weights)]
                )
                tokens.append(int(rng.choice(len(chances), p=chances / chances.sum())))
                if grammar.accept(tokens[-1]):
                    yield tokenizer.decode(tokens, skip_special_tokens=True)
                    break

    return lambda *given: list(walks(*given))


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[Cat | Pack, pydantic.Field(discriminator="kind")],
        pydantic.UUID4,
        pydantic.IPvAnyAddress,
        ipaddress.IPv4Address,
        pydantic.SecretStr,
        pydantic.Base64Bytes,
        Path,
        set[Colour],
        dict[Colour, bool],
        dict[Annotated[str, pydantic.Field(max_length=2)], bool],
        tuple[bool, Colour],
        pydantic.conint(gt=-(2**63), lt=2**63),
    ],
    ids=str,
)
def test_what_a_pydantic_schema_allows_its_type_accepts(values, kind):
    adapter = pydantic.TypeAdapter(kind)
    texts = values(adapter.json_schema())
    assert len(set(texts)) > 1
    for text in texts:
        adapter.validate_json(text)
        jsonschema.validate(json.loads(text), adapter.json_schema())


@pytest.mark.parametrize(
    "schema",
    [
        {
            "type": "string",
            "format": "email",
            "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@([a-z]+\.)+[a-z]{2,3}$",
        },
        {"type": "string", "format": "hostname", "pattern": r"^(?=.{1,253}\.?$)[a-z]+$"},
        {"type": "string", "format": "cuid", "pattern": "^c[a-z]{8}$"},
        {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False}
        | {"properties": {"a": {"type": "boolean"}}},
        {"anyOf": [{"not": {}}, {"type": "boolean"}]},
        {"type": "number", "minimum": -1.7e308, "maximum": 1.7e308},
        {"oneOf": [record(a={"type": "null"}), record(b={"type": "boolean"}), {"type": "null"}]},
        {"oneOf": [{"properties": {"t": {"const": n}}, "type": "object"} for n in (1, 2)]},
        {"type": "object", "patternProperties": {"": {"type": "null"}}, "maxProperties": 2},
        {"$schema": DRAFT_7, "$ref": "#b", "definitions": {"b": {"$id": "#b", "type": "boolean"}}},
        {"$schema": DRAFT_7} | record(a={"$id": "#/properties/a", "type": "boolean"}),
        record(format={"const": {"format": "x"}}, uniqueItems={"type": "boolean"}),
    ],
)
def test_other_ordinary_schemas_give_values_that_fit(values, schema):
    texts = values(schema)
    assert len(set(texts)) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "pattern": "^(?=.*a)"}, "pattern"),
        ({"not": {"type": "string"}}, "not"),
        ({"type": "array", "contains": {"const": 1}}, "contains"),
        ({"$ref": "#/gone"}, r"\$ref"),
        ({"$ref": "#"}, r"\$ref"),
        ({"patternProperties": {"^(?!a)": True}}, "'patternProperties' cannot"),
        ({"patternProperties": {"^a": True, "b": True}}, "'patternProperties' cannot"),
        ({"propertyNames": {"pattern": "^(?!a)"}}, "'propertyNames' cannot"),
        ({"properties": {"a": True, "b": True}, "maxProperties": 1}, "'maxProperties' cannot"),
        ({"type": "number", "multipleOf": 0}, "multipleOf"),
        ({"enum": []}, "'enum' cannot"),
        ({"uniqueItems": "yes"}, "uniqueItems"),
        ({"$schema": DRAFT_7, "dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        (chain(3000), r"\$ref"),
        ({"type": "integer", "multipleOf": 999983}, "seconds to compile"),
    ],
)
def test_schema_that_cannot_be_enforced_names_the_cause_and_spares_the_next(
    compiler, values, schema, keyword
):
    with pytest.raises(InvalidRequest, match=f"field 'json_schema'.*{keyword}") as refusal:
        compiler.compile(Request(json_schema=schema))
    assert refusal.value.error_code == "invalid_schema"
    assert values({"const": keyword}, 1) == [json.dumps(keyword)]


def test_schema_is_tried_once_however_many_ask(compiler):
    before = compiler._tried.cache_info().misses
    with ThreadPoolExecutor(4) as pool:
        grammars = list(pool.map(compiler.compile, [Request(json_schema=chain(300))] * 8))
    assert len({id(grammar._matcher) for grammar in grammars}) == 1
    assert compiler._tried.cache_info().misses == before + 1


def test_lexer_that_one_request_has_filled_is_not_given_to_the_next(compiler, monkeypatch):
    monkeypatch.setattr(grammar_module, "LIMITS", LLParserLimits(max_lexer_states=300))
    schema = {"type": "string", "pattern": "^[a-z ]*e[a-z ]{30}X$"}
    with pytest.raises(InvalidRequest):
        grammar = compiler.compile(Request(json_schema=schema)).copy()
        for token in compiler.tokenize('"' + "".join(random.Random(0).choices("ae", k=600))):
            grammar.allowed()
            grammar.accept(token)
    fresh = compiler.compile(Request(json_schema=schema)).copy()
    assert not fresh.accept(compiler.tokenize('"')[0])
    assert fresh.allowed().any()
    fresh.check()


def test_lexer_that_has_grown_for_long_is_let_go(compiler):
    request = Request(json_schema={"type": "string", "maxLength": 4321})
    first = compiler.compile(request)
    first._start.wear = grammar_module._MOST_WEAR
    assert compiler.compile(request)._matcher is not first._matcher


def test_key_order_tells_schemas_apart(values):
    null = {"type": "null"}
    for schema in (record(a=null, b=null), record(b=null, a=null)):
        (text,) = values(schema | {"required": ["a", "b"], "additionalProperties": False}, 1)
        assert list(json.loads(text)) == list(schema["properties"])


def test_repeat_in_a_set_is_an_error_and_never_an_answer(engine):
    pair = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2}
    end = one(engine, prompt="Hi", json_schema=pair | {"uniqueItems": True}).end
    assert (end.error_code, "uniqueItems" in end.error) == ("invalid_schema", True)
    assert (engine.load().running, engine.load().waiting) == (0, 0)
    kind = dict[str, tuple[list[int], set[int]]]
    nested = Request(json_schema=pydantic.TypeAdapter(kind).json_schema())
    check_unique_items(nested, '{"a": [[1, 1], [1, 2]]}', [])
    with pytest.raises(InvalidRequest):
        check_unique_items(nested, '{"a": [[1, 2], [1, 1]]}', [])


def test_keyword_counts_under_a_draft_that_is_older_than_it(values):
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}
    assert set(values(schema)) == {"1"}


def test_dead_end_among_the_keys_is_blamed_on_their_pattern(engine):
    schema = {"type": "object", "patternProperties": {"^a$": {"$ref": "#/$defs/a"}}}
    schema |= {"required": ["a"], "additionalProperties": False, "$defs": {"a": {"type": "null"}}}
    comma = {14: 100}
    error = one(engine, prompt="Hi", json_schema=schema, logit_bias=comma).end.error
    assert "'patternProperties' cannot be enforced" in error
    assert "$ref" not in error


def test_repeated_key_does_not_count_towards_min_properties():
    request = Request(json_schema={"type": "object", "minProperties": 2})
    check_unique_items(request, '{"a": 1, "b": 2, "a": 3}', [])
    with pytest.raises(InvalidRequest, match="minProperties"):
        check_unique_items(request, '{"a": 1, "a": 2}', [])


def random_schema(rng, depth):
    def below():
        return random_schema(rng, depth - 1) if depth else rng.choice([{"type": "null"}, True])

    def branches():
        return [below() for _ in range(rng.randrange(1, 4))]

    makers = [
        lambda: {"type": rng.choice(["string", "integer", "boolean", ["null", "number"]])},
        lambda: {"enum": rng.sample([1, "a", None, [2], {"a": 1}], 2)},
        lambda: {"type": "string", "pattern": rng.choice(["^a+$", "((", "(" * 300 + ")" * 300])},
        lambda: {"$ref": rng.choice(["#", "#/$defs/a", "#/$defs/b", "#/oneOf/0"])},
        lambda: record(t={"const": rng.randrange(3)}, a=below()),
        lambda: {"type": "object", "properties": {rng.choice("tab"): below()}},
        lambda: {"type": "object", "propertyNames": below(), "additionalProperties": below()},
        lambda: {"type": "array", "items": below(), "uniqueItems": rng.random() < 0.5},
        lambda: {rng.choice(["anyOf", "oneOf", "oneOf", "allOf"]): branches()},
        lambda: {"oneOf": branches()},
    ]
    schema = rng.choice(makers)()
    if rng.random() < 0.1:
        keyword = rng.choice(["type", "format", "required", "properties", "oneOf", "not", "items"])
        schema[keyword] = rng.choice([None, 7, "x", [], [[]], [{}], {}, {"a": 1}])
    return schema


def test_any_schema_gives_values_that_fit_or_its_own_error(values):
    rng, checked = random.Random(0), 0
    for _ in range(300):
        schema = random_schema(rng, 2) | {"$defs": {name: random_schema(rng, 1) for name in "ab"}}
        try:
            texts = values(schema, 2)
            for text in texts:
                check_unique_items(Request(json_schema=schema), text, [])
        except InvalidRequest:
            continue
        for text in texts:
            try:
                fits = jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
            except Exception:  # the schema is malformed or circular, so that there is no verdict
                continue
            assert fits, (schema, text)
            checked += 1
    assert checked > 200
