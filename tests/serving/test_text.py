"""Chats and completions, through OpenAI's client, against the Python API."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from legato.models.language.reply import Reply
from tests.serving.support import until

CHAT = [{"role": "system", "content": "Be é"}, {"role": "user", "content": "Hi"}]


class Colour(pydantic.BaseModel):
    name: Literal["red", "green"]


class Paint(pydantic.BaseModel):
    colour: Colour
    glossy: bool


TOOLS = [openai.pydantic_function_tool(Paint), openai.pydantic_function_tool(Colour)]


@pytest.fixture
def chat(client):
    defaults = {"model": "llama", "messages": CHAT, "max_tokens": 12, "temperature": 0}
    return lambda **fields: client.chat.completions.create(**defaults | fields)


def test_a_chat_is_the_python_apis_whole_and_streamed(chat, models):
    wanted = models["llama"].generate(CHAT, 12, logprobs=3)
    options = {"logprobs": True, "top_logprobs": 3, "model": "gpt-4o-mini"}
    whole = chat(**options)
    *chunks, last = chat(**options, stream=True, stream_options={"include_usage": True})
    parts = [x.choices[0] for x in chunks]
    assert whole.choices[0].message.content == wanted.text
    assert "".join(x.delta.content or "" for x in parts) == wanted.text
    assert whole.choices[0].finish_reason == parts[-1].finish_reason == "length"
    assert whole.usage == last.usage and whole.model == last.model == "llama"
    assert whole.usage.completion_tokens == 12
    assert whole.usage.prompt_tokens == len("[system]Be é[user]Hi[reply]".encode())
    for found in (
        whole.choices[0].logprobs.content,
        [y for x in parts for y in x.logprobs.content],
    ):
        assert [x.logprob for x in found] == pytest.approx(
            [x.logprob for x in wanted.logprobs], 1e-4
        )
        assert bytes(y for x in found for y in x.bytes).decode(errors="replace") == wanted.text
        assert {len(x.top_logprobs) for x in found} == {3}


def test_each_choice_draws_with_the_next_seed_at_openais_temperature(chat, models):
    found = chat(temperature=None, top_p=0.9, seed=7, n=2, extra_body={"top_k": 50})
    wanted = [models["llama"].generate(CHAT, 12, 1.0, 0.9, 50, seed).text for seed in (7, 8)]
    assert [x.message.content for x in found.choices] == wanted and len(set(wanted)) == 2


def test_messages_reach_the_template_in_its_own_form(chat, models):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    given = [
        {"role": "developer", "content": [{"type": "text", "text": x} for x in "ab"]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ]
    found = chat(messages=given, tools=TOOLS, extra_body={"chat_template_kwargs": {"mood": "!"}})
    prompt = '<Paint><Colour>![system]a\nb[assistant]{"a": 1}[tool]2[reply]'
    assert found.usage.prompt_tokens == len(prompt)
    assert found.choices[0].message.content == models["llama"].generate(prompt, 12).text


def test_completions_of_several_prompts_are_the_python_apis(client, models):
    prompts, create = ["Once", "ab é"], client.completions.create
    wanted = models["llama"].generate(prompts, 16, logprobs=1)
    found = create(model="llama", prompt=prompts, temperature=0, logprobs=1)
    assert [x.text for x in found.choices] == [x.text for x in wanted]
    assert found.choices[1].logprobs.token_logprobs == pytest.approx(
        [x.logprob for x in wanted[1].logprobs], 1e-4
    )
    assert (found.usage.prompt_tokens, found.choices[1].logprobs.text_offset[0]) == (9, 4)
    by_ids = create(model="llama", prompt=[1, 2, 3], temperature=0, max_tokens=5)
    assert by_ids.choices[0].text == models["llama"].generate([1, 2, 3], 5).text
    # OpenAI's own chunks have no finish reason until the last, though its type asks for one.
    lax = client.with_options(_extra_kwargs={"_strict_response_validation": False}).completions
    stop = next(x for x in wanted[0].text[2:] if x.isascii())
    chunks = list(
        lax.create(model="llama", prompt="Once", temperature=0, stream=True, echo=True, stop=stop)
    )
    assert "".join(x.choices[0].text for x in chunks) == "Once" + wanted[0].text.partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_reply_follows_a_schema(client, models):
    options = {"model": "llama", "messages": CHAT, "temperature": 0}
    message = client.chat.completions.parse(**options, response_format=Paint).choices[0].message
    schema = TOOLS[0]["function"]["parameters"]
    assert message.content == models["llama"].generate(CHAT, json_schema=schema).text
    assert isinstance(message.parsed, Paint)


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Paint"}}]
)
def test_a_call_that_is_required_follows_its_schema_whole_and_streamed(client, choice):
    options = {"model": "llama", "messages": CHAT, "tools": TOOLS, "tool_choice": choice, "seed": 1}
    whole = client.chat.completions.parse(**options).choices[0]
    with client.chat.completions.stream(**options) as events:
        streamed = events.get_final_completion().choices[0]
    for found in (whole, streamed):
        (call,) = found.message.tool_calls
        assert found.finish_reason == "tool_calls" and not found.message.content
        assert type(call.function.parsed_arguments).__name__ == call.function.name
        assert call.function.arguments == whole.message.tool_calls[0].function.arguments
    assert choice == "required" or call.function.name == "Paint"
    reply = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    again = [*CHAT, streamed.message, reply]
    assert client.chat.completions.create(model="llama", messages=again, max_tokens=1).choices


@pytest.mark.parametrize("draft", ["04", "07"])
def test_a_required_call_keeps_its_references_and_is_not_cut_by_a_stop_string(chat, draft):
    parameters = {
        "$schema": f"http://json-schema.org/draft-{draft}/schema#",
        "definitions": {"x": {"enum": [1]}},
        "properties": {"x": {"$ref": "#/definitions/x"}},
        "required": ["x"],
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    found = chat(tools=tools, tool_choice="required", stop=",", max_tokens=99).choices[0]
    assert json.loads(found.message.tool_calls[0].function.arguments) == {"x": 1}


def test_too_many_stop_strings_are_told_the_limit(chat):
    with pytest.raises(openai.BadRequestError, match="at most 32"):
        chat(stop=list(map(str, range(33))))


@pytest.mark.parametrize("stream", [False, True])
def test_calls_that_the_model_chooses_are_kept_or_made_again_if_they_break_a_strict_schema(
    chat, models, monkeypatch, stream
):
    calls = ({"name": "Colour", "arguments": {"name": x}} for x in ("red", "blue"))
    text = "Well." + "".join(f"<tool_call>{json.dumps(x)}</tool_call>" for x in calls)
    script = iter([*models["llama"]._tokenizer.encode(text), 256])

    def add(reply, token, logprob=None, real=Reply.add):
        return real(reply, next(script) if reply._tools else token, logprob)

    monkeypatch.setattr(Reply, "add", add)
    found = chat(tools=TOOLS, max_tokens=200, stream=stream, seed=0)
    choices = [x.choices[0] for x in found] if stream else found.choices
    messages = [x.delta if stream else x.message for x in choices]
    first, second = (json.loads(y.function.arguments) for x in messages for y in x.tool_calls or ())
    assert first == {"name": "red"} and Colour(**second)
    assert "".join(x.content or "" for x in messages) == "Well."
    assert choices[-1].finish_reason == "tool_calls"


def test_clients_at_once_get_their_own_replies(chat, models):
    chats = [[{"role": "user", "content": f"number {n}" * n}] for n in range(1, 13)]
    with ThreadPoolExecutor(12) as pool:
        found = pool.map(lambda x: chat(messages=x).choices[0].message.content, chats)
        assert list(found) == [x.text for x in models["llama"].generate(chats, 12)]


def test_a_client_that_leaves_frees_its_sequences(chat, served, models, monkeypatch):
    monkeypatch.setattr(Reply, "add", lambda reply, *_, real=Reply.add: real(reply, 65))
    name = 'legato_tokens_total{kind="completion",model="llama"}'
    before = served.metric(name)
    with chat(stream=True, max_tokens=None, n=64) as chunks:
        next(x for x in chunks if x.choices[0].delta.content)
    until(lambda: not (models["llama"]._engine._thread or served.service.running["http"]))
    assert models["llama"]._engine.used_blocks == 0 and served.metric(name) == before


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("messages", {"messages": []}),
        ("messages", user("long " * 1_000_000)),
        ("messages[0].role", {"messages": [{"role": "cat", "content": ""}]}),
        ("messages[0].content[0]", user([{"type": "image_url", "image_url": {"url": "file:///"}}])),
        ("frequency_penalty", {"frequency_penalty": 0.5}),
        ("logit_bias", {"logit_bias": {"5": 1}}),
        ("reasoning_effort", {"reasoning_effort": "low"}),
        ("store", {"store": True}),
        ("temperature", {"temperature": 3}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("stream_options", {"stream_options": {"include_usage": True}}),
        ("stop", {"stop": "x" * 300}),
        ("stop", {"stop": ",", "response_format": {"type": "json_object"}}),
        ("response_format", {"response_format": {"type": "json_object", "json_schema": {}}}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tools[0]", {"tools": [{"type": "custom", "custom": {"name": "a"}}]}),
        (
            "response_format",
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": {"$ref": "file:///x"}},
                }
            },
        ),
        ("Colour", {"extra_body": {"Colour": 1}}),
        ("model", {"model": "whisper"}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(chat, param, fields):
    with pytest.raises(openai.BadRequestError) as refused:
        chat(**fields)
    assert refused.value.param.startswith(param) and param in refused.value.message


def test_fields_that_ask_for_nothing_are_taken(chat):
    neutral = {"frequency_penalty": 0, "logit_bias": {}, "store": False, "user": "u", "stop": []}
    assert chat(**neutral, n=1, tools=None).choices == chat().choices
    assert chat(max_completion_tokens=0).choices[0].message.content == ""


@pytest.mark.parametrize(
    "body", [b"", b"[1]", b"{", b"\xff", b"[" * 9999, b'{"prompt": "\\ud800"}']
)
def test_a_body_that_is_no_json_object_is_refused(served, body):
    assert served.http("POST", "/v1/completions", content=body).status_code == 400
