"""`legato generate`"""

from typing import Annotated

import typer

from legato.cli.options import Device
from legato.models import LanguageModel

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(
    prompt: Annotated[str, typer.Argument(help="A chat model's message, or text to continue.")],
    model: Annotated[str, typer.Option(help="A hub name or a folder.")] = _MODEL,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 128,
    device: Device = None,
) -> None:
    """Print a language model's answer, as it comes."""
    loaded = LanguageModel.load(model, device=device)
    given = [{"role": "user", "content": prompt}] if loaded.chat_template else prompt
    for piece in loaded.stream(given, max_tokens):
        print(piece, end="", flush=True)
    print()
