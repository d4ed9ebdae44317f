"""A snapshot of all that the docs let a user's program name. `make generated` writes it to surface.txt."""

import inspect
from pathlib import Path

import typer

import truetune
from truetune.cli.app import app
from truetune.job.file import known_keys

LISTING = Path(__file__).parents[1] / "tests/compatibility/surface.txt"


def commands(command, name):
    yield name
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield from (f"{name} argument {place}: {each.name}" for place, each in enumerate(arguments, 1))
    for option in (each for each in command.params if each not in arguments):
        yield from (f"{name} {flag}{' (required)' * option.required}" for flag in option.opts + option.secondary_opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def functions(thing, name):
    yield name
    if inspect.isclass(thing) and issubclass(thing, Exception):
        yield from (f"{name} is a {base.__name__}" for base in thing.__mro__[1:-2])
        return
    for place, parameter in enumerate(inspect.signature(thing).parameters.values(), 1):
        position = f"{place}: " * (parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
        yield f"{name}({position}{parameter.replace(annotation=parameter.empty)})"
    for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
        if not member.startswith("_"):
            yield from functions(value, f"{name}.{member}") if callable(value) else [f"{name}.{member}"]


def current():
    found = {*commands(typer.main.get_command(app), "truetune"), *(f"key {'.'.join(key)}" for key in known_keys())}
    return found.union(*(functions(getattr(truetune, name), name) for name in truetune.__all__))


def listed():
    return set(LISTING.read_text().splitlines())


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in sorted(current())))
