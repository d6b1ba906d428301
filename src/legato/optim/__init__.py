"""Optimizers and learning-rate schedules, with the shape, names and defaults of Optax."""

from legato.optim.optimizers import (
    adam,
    adamw,
    apply_updates,
    chain,
    clip_by_global_norm,
    ema,
    global_norm,
    set_to_zero,
    sgd,
)
from legato.optim.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    exponential_decay,
    join_schedules,
    linear_schedule,
    warmup_cosine_decay_schedule,
)
from legato.optim.transformation import GradientTransformation
from legato.optim.wrappers import MultiSteps, apply_if_finite, masked, skip_not_finite

__all__ = [
    "GradientTransformation",
    "MultiSteps",
    "adam",
    "adamw",
    "apply_if_finite",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "ema",
    "exponential_decay",
    "global_norm",
    "join_schedules",
    "linear_schedule",
    "masked",
    "set_to_zero",
    "sgd",
    "skip_not_finite",
    "warmup_cosine_decay_schedule",
]
