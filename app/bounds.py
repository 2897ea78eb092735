"""The values that a number may have. They are the same for a flag and for a setting after the colon of --method."""

import argparse
from collections.abc import Callable, Collection, Sequence
from typing import Any

from app.method.method import Method
from app.method.settings import as_text, cannot_be_meant
from plumbing.errors import UserError


def bounded(kind: type, most: int, or_zero: bool = False) -> Callable[[str], float]:
    what = ("a whole number" if kind is int else "a number") + (" of 0 or more" if or_zero else " above 0")

    def parse(text: str) -> float:
        try:
            if 0 < kind(text) <= most or (or_zero and kind(text) == 0):
                return kind(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {what}, and at most {most:,}, not {text!r}")

    return parse


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number of 0 or more, and below 1, not {text!r}")
    return float(text)


count = bounded(int, 10**9)
width = bounded(int, 2**14, or_zero=True)
epochs = bounded(int, 1000)
steps = bounded(int, 10**6)
rate = bounded(float, 1)
factor = bounded(float, 100, or_zero=True)
BY_FIELD: dict[str, Callable[[str], float]] = {  # of a recipe. For a pair, it is that of each part
    **{"epochs": epochs, "steps": steps, "widths": width, "lr": rate, "eps": rate},
    **{"warmup": bounded(float, 1, or_zero=True), "clip": bounded(float, 10**9)},
    **dict.fromkeys(["batch_size", "share", "top_k"], count),
    **dict.fromkeys(["betas", "dropout", "untrained"], fraction),
    **dict.fromkeys(["weight_decay", "up_std", "gamma", "lm_weight", "ans_weight"], factor),
}


def is_like(value: Any, usual: Any) -> bool:
    if isinstance(usual, tuple):
        return isinstance(value, tuple) and len(value) == len(usual) and all(map(is_like, value, usual))
    if type(usual) in (int, float):
        return type(value) in (int, type(usual)) and 0 <= value < float("inf")
    return usual is None or type(value) is type(usual)


def check_widths(widths: Sequence[int]) -> None:
    if widths and not any(widths):
        raise UserError("Two widths of 0 leave nothing to train. Make one of them larger.")


def check_bounds(method: Method, held: Collection[str] = ()) -> None:
    """The settings that a run folder has `held` from its start are beyond question, so that it can go on."""
    given = {key: value for key, value in method.recipe_settings.items() if key not in held}
    for key, value in given.items():
        parts = value if isinstance(value, tuple) else [value]
        try:
            for number in [part for part in parts if key in BY_FIELD and type(part) in (int, float)]:
                BY_FIELD[key](str(number))
        except argparse.ArgumentTypeError as error:
            raise UserError(f"The setting {as_text({key: value})} cannot be meant: {error}.") from None
        if not is_like(value, usual := 100 if key == "steps" else getattr(method.fast, key)):
            raise cannot_be_meant(key, value, usual)
    check_widths(given.get("widths", ()))
    if {"epochs", "steps"} <= given.keys():
        raise UserError("The setting steps takes the place of epochs. Give only one of them.")
    for key in sorted(method.constants.keys() - method.names_used - set(held)):
        raise UserError(f"{method.path} never reads {key}, so setting it would change nothing. Leave it out.")
