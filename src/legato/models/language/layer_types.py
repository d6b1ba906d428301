"""Which layers of a transformer attend to every token, to a sliding window, or through a state."""

from legato.models.language.families import Family
from legato.models.settings import MAX_LAYERS, MAX_POSITIONS, Settings, is_text, list_of

#: As in transformers, any layer with a recurrent state is `LINEAR`.
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def read_window(settings: Settings, family: Family, context: int) -> int | None:
    if family.slides:
        is_used = settings.flag("use_sliding_window")
        return settings.size("sliding_window", None, MAX_POSITIONS) if is_used else None
    settings.require({"use_sliding_window": None})
    # Llama's layers have no window, but transformers' cache for them would.
    if not family.hybrid and settings.size("sliding_window", context, MAX_POSITIONS) < context:
        settings.require({"sliding_window": None})
    return None


def read_layer_types(settings: Settings, family: Family, has_window: bool) -> tuple[str, ...]:
    count = settings.size("num_hidden_layers", 32, MAX_LAYERS)
    interval = settings.size("full_attention_interval", 4) if family.hybrid else 1

    def usual_type(layer: int) -> str:
        if has_window and family.slides and family.slides(settings, layer):
            return SLIDING
        return LINEAR if (layer + 1) % interval else FULL

    usual = [usual_type(n) for n in range(count)]
    layers = settings.get("layer_types", usual, list_of(is_text), "a list of names")
    if len(layers) != count:
        raise settings.invalid(f"layer_types names {len(layers)} layers, not {count}")
    for kind in layers:
        if kind == SLIDING and family.slides:
            if not has_window:
                raise settings.invalid(f"layer_types has {kind!r}, but no sliding_window is in use")
        elif kind != FULL and not (family.hybrid and kind == LINEAR):
            raise settings.invalid(f"layer_types: {kind!r} is not supported")
    if layers != usual and not family.reads_layer_types:
        raise settings.invalid("layer_types: in this family a sliding_window holds for every layer")
    return tuple(layers)
