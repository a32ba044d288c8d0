"""Parsers for the values of command-line options."""

import argparse

PRECISIONS = ["f32", "bf16"]


def names_from(choices):
    def parse(text):
        names = text.split(",")
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return names

    return parse


def positive(kind):
    def number(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    return number


def list_of(kind):
    def values(text):
        return [kind(part) for part in text.split(",")]

    return values
