"""`legato generate`"""

from typing import Annotated

import typer

import legato as lg
from legato.cli.files import print_in_utf8
from legato.cli.options import Device, tell
from legato.models import LanguageModel

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LIMITS = {
    "max_tokens": "--max-tokens",
    "context": "the end of the model's context",
    "kv_cache": "the memory for the KV cache",
    "max_new_tokens": "the model's max_new_tokens; --max-tokens overrides it",
    "max_length": "the model's max_length; --max-tokens overrides it",
}


def generate(
    prompt: Annotated[str, typer.Argument(help="A chat model's message, or text to continue.")],
    model: Annotated[str, typer.Option(help="A hub name, a folder or a GGUF file.")] = _MODEL,
    max_tokens: Annotated[
        int | None, typer.Option(help="The most tokens to generate.", show_default="to the end")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A chat model's system prompt.")] = None,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[
        int | None, typer.Option(help="Draw from this many tokens.", show_default="all")
    ] = None,
    top_p: Annotated[float, typer.Option(help="Draw from this much of the probability.")] = 1.0,
    min_p: Annotated[
        float, typer.Option(help="Draw from tokens at least this likely, beside the likeliest.")
    ] = 0.0,
    repetition_penalty: Annotated[
        float | None, typer.Option(help="Above 1 discourages repeats.", show_default="the model's")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Gives the same draws each time.", show_default="a new one")
    ] = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="Text that ends the answer. May be given again.")
    ] = None,
    json_schema: Annotated[
        str | None, typer.Option(help="A JSON schema, as text, to which the answer is held.")
    ] = None,
    quantize: Annotated[str | None, typer.Option(help="int8, int4 or fp8.")] = None,
    device: Device = None,
) -> None:
    """Print a language model's answer, as it comes."""
    loaded = LanguageModel.load(model, device=device, quantize=quantize)
    chat = [{"role": "user", "content": prompt}]
    if system is not None:
        if not loaded.chat_template:
            raise lg.ArgumentError("--system needs a model with a chat template")
        chat.insert(0, {"role": "system", "content": system})
    pieces = loaded.stream(
        chat if loaded.chat_template else prompt,
        max_tokens,
        temperature,
        top_p,
        top_k,
        seed,
        stop or (),
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        json_schema=json_schema,
    )
    print_in_utf8()
    try:
        while True:
            print(next(pieces), end="", flush=True)
    except StopIteration as end:
        result = end.value
    print(flush=True)
    if result.cut_by:
        tell(f"the text was cut after {len(result.tokens)} tokens by {_LIMITS[result.cut_by]}")
