"""Replies held to a JSON schema, and tools."""

import json
import random

import jsonschema
import pytest

import legato as lg
from legato.models import LanguageModel, ToolCall
from legato.models.checkpoint import Checkpoint
from legato.models.language.reply import Reply
from legato.models.language.sampling_params import Limit
from legato.models.language.tool_calls import ToolParser
from legato.models.pretrained.tokenizer import Tokenizer
from tests.models.test_language import CHAT, PROMPT, load, peer
from tests.models.tiny_language import edit, make_tokenizer, peer_tokens

NAME = {"type": "string", "maxLength": 5}
SCHEMAS = [
    {
        "type": "object",
        "properties": {"name": NAME, "age": {"type": "integer", "minimum": 0, "maximum": 120}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
    {"type": "array", "items": {"enum": ["é", "a b", 3, None]}, "minItems": 1, "maxItems": 4},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"anyOf": [{"type": "boolean"}, {"$ref": "#/$defs/name"}], "$defs": {"name": NAME}},
    {"type": "integer", "minimum": -99, "maximum": 99999},
]
WEATHER = {
    "name": "weather",
    "parameters": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
}
TOOLS = [{"type": "function", "function": WEATHER}, {"name": "now"}]
OSLO = ToolCall("weather", {"city": "Oslo", "days": 2})
MARKUP = "</think> <tool_call>"
AS_JSON = '{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}'
AS_XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_reply_of_a_random_model_validates(saved, compiled_device, schema):
    model, prompts = load(saved("llama"), compiled_device), [[n] for n in range(40)]
    results = model.generate(prompts, temperature=1.5, seed=0, json_schema=schema)
    for result in results:
        assert result.finish_reason == "stop"
        jsonschema.validate(json.loads(result.text), schema)
    assert len({x.text for x in results}) > 1


def test_a_schema_streams_and_may_be_text_and_a_limit_cuts_it(saved, cpu):
    model = load(saved("llama"))
    whole = model.generate(CHAT, json_schema=SCHEMAS[0])
    assert "".join(model.stream(CHAT, json_schema=json.dumps(SCHEMAS[0]))) == whole.text
    assert model.generate(CHAT, len(whole.tokens), json_schema=SCHEMAS[0]) == whole
    cut = model.generate(CHAT, 4, json_schema=SCHEMAS[0])
    assert (cut.text, cut.cut_by) == ('{"na', "max_tokens")


@pytest.mark.parametrize(
    "schema",
    [
        "{",
        "[]",
        3,
        {"type": "text"},
        {"$ref": "#/none"},
        {"properties": {"a": {"enum": [2**53 + 1]}}},
        {"enum": [{1}]},
        {"type": "array", "uniqueItems": True},
    ],
    ids=repr,
)
def test_a_schema_that_cannot_be_kept_to_is_refused(saved, schema):
    with pytest.raises(lg.ArgumentError, match="json_schema"):
        load(saved("llama"), "reference").stream(PROMPT, json_schema=schema)


@pytest.mark.parametrize(
    "file", ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
)
def test_tools_and_options_reach_the_template_as_in_transformers(folder, file):
    template = "{{ tools[1] | tojson }}{{ mood }}{{ messages[0].content }}"
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text(template)
    given = make_tokenizer().apply_chat_template(CHAT, TOOLS, chat_template=template, mood="calm")
    model = LanguageModel.load(folder, device="reference")
    result = model.generate(CHAT, 5, tools=TOOLS, template_options={"mood": "calm"})
    assert result.tokens == peer_tokens(peer("llama"), given["input_ids"], 5)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (CHAT, {"tools": TOOLS}, "no place for tools"),
        (CHAT, {"tools": [len]}, "tools must be a list"),
        (CHAT, {"tools": [{"function": {}}]}, "tools must be a list"),
        (CHAT, {"template_options": {"messages": []}}, "cannot set messages"),
        (CHAT, {"template_options": "x"}, "must be a dict"),
        ("text", {"tools": TOOLS}, "need a prompt of chat messages"),
    ],
)
def test_tools_or_options_that_would_be_ignored_are_refused(saved, prompt, options, message):
    with pytest.raises(lg.Error, match=message):
        load(saved("llama"), "reference").generate(prompt, **options)


@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (f"<tool_call>\n{AS_JSON}\n</tool_call>", "", [OSLO]),
        (f"Let me see.\n<tool_call>{AS_JSON}", "Let me see.\n", [OSLO]),
        (f'<tool_call>[{AS_JSON}, {{"name": "now"}}]</tool_call>', "", [OSLO, ToolCall("now", {})]),
        (AS_XML.format("Oslo") + "\n" + AS_XML.format("Oslo") + " Done.", " Done.", [OSLO] * 2),
        (AS_XML.format("7"), "", [ToolCall("weather", {"city": "7", "days": 2})]),
        (" " + AS_JSON.replace("arguments", "parameters"), "", [OSLO]),
        (f"<think><tool_call>{AS_JSON}</tool_call></think>No.", None, []),
        (f"<tool_call>{AS_JSON[:-1]}</tool_call>", None, []),
        ('<tool_call>{"name": "other", "arguments": {}}</tool_call>', None, []),
        ('{"name": ["weather"]} is 1 < 2 <tool', None, []),
        ("[1, 2]", None, []),
        (f"<think>I could say <tool_call>{AS_JSON}</tool_call> but", None, []),
        (
            f"<think>Yes.</think>\n<tool_call>{AS_JSON}</tool_call>\n",
            "<think>Yes.</think>\n",
            [OSLO],
        ),
        (AS_XML.format(MARKUP), "", [ToolCall("weather", {"city": MARKUP, "days": 2})]),
        ("<tool_call><function=now><parameter=a>1</function></tool_call>", None, []),
        ('{"name": "now", "description": "The time."}', None, []),
    ],
)
def test_calls_are_taken_out_of_the_text_also_in_a_stream(saved, reply, text, calls):
    tokenizer, choose = Tokenizer.load(Checkpoint(saved("llama"))), random.Random(0)
    tokens, pieces = tokenizer.encode(reply), []
    made = Reply(tokenizer, Limit(len(tokens), "x"), (), (), streams=True, tools=ToolParser(TOOLS))
    for token in tokens:
        if made.add(token) or choose.random() < 0.5:
            pieces.append(made.take())
    assert (made.result.text, made.result.tool_calls) == (reply if text is None else text, calls)
    assert "".join(pieces) == made.result.text


def test_a_call_in_reasoning_that_the_template_opened_is_text():
    reply = f"<tool_call>{AS_JSON}</tool_call>"
    assert ToolParser(TOOLS, "assistant\n<think>\n").split(reply) == (reply, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"const": "7"}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": None, "enum": None, "$ref": "#/properties/x"}, "[7]", [7]),
        ([], "True", True),
    ],
)
def test_an_argument_in_xml_has_the_type_of_its_schema(schema, text, value):
    parameters = {"properties": {"x": schema}, "$defs": {"code": {"enum": ["7"]}}}
    reply = f"<tool_call><function=f><parameter=x>{text}</parameter></function></tool_call>"
    parser = ToolParser([{"name": "f", "parameters": parameters}])
    assert parser.split(reply) == ("", [ToolCall("f", {"x": value})])


@pytest.mark.parametrize(
    ("least", "most"), [(2**53 + 1, 2**53 + 3), (0, 10**17 - 1), (1 - 10**17, 0), (0, 2**63 - 1)]
)
def test_bounds_that_float64_cannot_hold_are_not_loosened(saved, least, most):
    model = load(saved("llama"), "reference")

    def accepts(number):
        grammar = model._grammars.for_schema({"type": "integer", "minimum": least, "maximum": most})
        tokens = model._tokenizer.encode(str(number)) + grammar.end_tokens[:1]
        return grammar._matcher.validate_tokens(tokens) == len(tokens)

    assert accepts((least + most) // 2)
    assert not (accepts(least - 1) or accepts(most + 1))


def test_a_literal_may_spell_a_special_token(saved):
    result = load(saved("llama"), "reference").generate("a", json_schema={"const": "a<end>"})
    assert result.text == '"a<end>"'


def test_spaces_in_json_are_not_cleaned_up(folder):
    always = {"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True}
    edit(folder / "tokenizer_config.json", clean_up_tokenization_spaces=True, **always)
    result = LanguageModel.load(folder, device="reference").generate(
        "a", json_schema={"const": "a ."}
    )
    assert result.text == '"a ."'
