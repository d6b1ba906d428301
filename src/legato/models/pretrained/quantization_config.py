"""What a checkpoint says of how it was quantised."""

from dataclasses import dataclass

from legato.models.checkpoint import Checkpoint
from legato.models.settings import MAX_SIZE, Settings, is_integer, list_of

_KEY = "quantization_config"
# AutoGPTQ and AutoAWQ wrote these before transformers knew them.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_METHODS = ("awq", "gptq", "fp8", "fbgemm_fp8", "compressed-tensors")
_COMPRESSED = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")
#: The widths of values that fill a word.
BITS = (2, 4, 8)


@dataclass(frozen=True)
class Scheme:
    """Matrices may differ in their bits and groups, so their shapes have the last word on those."""

    method: str
    bits: int = 8
    #: The rows and columns that may share a scale. The last such block may be smaller.
    block_rows: tuple[int, ...] = ()
    group_sizes: tuple[int, ...] = ()
    #: GPTQ's first format stores them less one.
    offsets_zero_points: bool = False


def read_scheme(checkpoint: Checkpoint, has_qweights: bool) -> Scheme | None:
    config = checkpoint.config
    if holder := next((x for x in (config, config.section("text_config")) if _KEY in x), None):
        settings, method = holder.section(_KEY), None
    elif has_qweights and (file := next(filter(checkpoint.find, _OWN_FILES), None)):
        settings, method = checkpoint.settings(file), _OWN_FILES[file]
    elif has_qweights:
        raise config.invalid(f"the weights are quantised, and it has no {_KEY} to say how")
    else:
        return None
    # Writers differ in their case, as with "GEMM".
    lowered = {k: x.lower() if isinstance(x, str) else x for k, x in settings.values.items()}
    settings = Settings(lowered, settings.invalid)
    method = settings.choice("quant_method", method, _METHODS)
    if method == "compressed-tensors":
        return _compressed(settings)
    if method.endswith("fp8"):
        block = _block(settings, "weight_block_size")
        return Scheme(method, block_rows=block[:1], group_sizes=block[1:])
    return _awq(settings) if method == "awq" else _gptq(settings)


def _bits(settings: Settings, name: str, supported: tuple[int, ...]) -> int:
    bits = settings.size(name, None)
    if bits not in supported:
        raise settings.invalid(f"{name} must be {' or '.join(map(str, supported))}, not {bits}")
    return bits


def _groups(settings: Settings, name: str) -> tuple[int, ...]:
    size = settings.get(name, -1, lambda x: is_integer(x, -1, MAX_SIZE), "a size, or -1")
    return (size,) if size > 0 else ()


def _block(settings: Settings, name: str) -> tuple[int, ...]:
    are_sizes = list_of(lambda x: is_integer(x, 1, MAX_SIZE))
    return tuple(settings.get(name, (), lambda x: are_sizes(x) and len(x) == 2, "two sizes"))


def _awq(settings: Settings) -> Scheme:
    for name in ("version", "format", "checkpoint_format"):
        settings.choice(name, "gemm", ["gemm"])
    if settings.text("backend") == "llm-awq":
        raise settings.invalid("backend 'llm-awq' is not supported")
    settings.require({"zero_point": True})
    bits = _bits(settings, "w_bit" if "w_bit" in settings else "bits", (4,))
    groups = _groups(settings, "q_group_size" if "q_group_size" in settings else "group_size")
    return Scheme("awq", bits, group_sizes=groups)


def _gptq(settings: Settings) -> Scheme:
    settings.require({"is_marlin_format": None, "pack_dtype": "int32", "adapter": None})
    name = "checkpoint_format" if "checkpoint_format" in settings else "format"
    is_first = settings.choice(name, "gptq", ("gptq", "gptq_v2")) == "gptq"
    groups = _groups(settings, "group_size")
    return Scheme("gptq", _bits(settings, "bits", BITS), (), groups, is_first)


def _compressed(settings: Settings) -> Scheme:
    settings.require({"transform_config": None})
    settings.section("sparsity_config").choice("format", "dense", ["dense"])
    layout = settings.choice("format", None, (*_COMPRESSED, "mixed-precision"))
    groups = settings.section("config_groups")
    rows: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()
    for group in map(groups.section, groups.values):
        if "weights" not in group:
            continue
        group.choice("format", layout, _COMPRESSED)
        weights = group.section("weights")
        is_float = weights.choice("type", "int", ("int", "float")) == "float"
        _bits(weights, "num_bits", (8,) if is_float else BITS)
        weights.choice("strategy", "tensor", ("tensor", "channel", "group", "block"))
        block = _block(weights, "block_structure")
        rows, columns = rows + block[:1], columns + block[1:] + _groups(weights, "group_size")
    return Scheme("compressed-tensors", block_rows=rows, group_sizes=columns)
