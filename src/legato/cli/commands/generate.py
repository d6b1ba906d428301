"""`legato generate`"""

from typing import Annotated

import typer

from legato.cli.files import print_in_utf8
from legato.cli.options import Device, tell
from legato.models import LanguageModel

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LIMITS = {
    "max_tokens": "--max-tokens",
    "context": "the end of the model's context",
    "max_new_tokens": "the model's max_new_tokens; --max-tokens overrides it",
    "max_length": "the model's max_length; --max-tokens overrides it",
}


def generate(
    prompt: Annotated[str, typer.Argument(help="A chat model's message, or text to continue.")],
    model: Annotated[str, typer.Option(help="A hub name or a folder.")] = _MODEL,
    max_tokens: Annotated[
        int | None, typer.Option(help="The most tokens to generate.", show_default="to the end")
    ] = None,
    device: Device = None,
) -> None:
    """Print a language model's answer, as it comes."""
    loaded = LanguageModel.load(model, device=device)
    given = [{"role": "user", "content": prompt}] if loaded.chat_template else prompt
    pieces = loaded.stream(given, max_tokens)
    print_in_utf8()
    try:
        while True:
            print(next(pieces), end="", flush=True)
    except StopIteration as end:
        result = end.value
    print(flush=True)
    if result.cut_by:
        tell(f"the text was cut after {len(result.tokens)} tokens by {_LIMITS[result.cut_by]}")
