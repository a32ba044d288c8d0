"""Parsers for the values of command-line options."""

import argparse

from benchmarks.neighbours import find_workload
from benchmarks.real_workloads import REAL_MODELS

PRECISIONS = ["f32", "bf16", "f16", "mixed"]


def names_from(choices):
    def parse(text):
        names = text.split(",")
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return names

    return parse


def workload_names(text):
    names = [*REAL_MODELS] if text == "real" else text.split(",")
    try:
        for name in names:
            find_workload(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return names


def seed(text):
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or above")
    return int(text)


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
