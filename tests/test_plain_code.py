"""Keeps idioms that make a reader stop and decode them out of the package."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "platform" / "truetune"
REALLY_REPEATED = {" ", "_", "|", "`", "─", "█", b" ", b"\1", "[0-9a-f]"}  # padding, rules, bars, masks and so on
BOOLEAN_NAME = re.compile(r"(bool|any|all|isinstance|startswith|endswith|_?(is|has)_\w+)")

TIMES_A_FLAG = "write `x if flag else ...`, not `x * flag`"
REPEATED_TEXT = "write `text if flag else ''`; or, for a real repetition, add the text to REALLY_REPEATED"
LOOP_AS_IF = "this loop never has a second round: write an `if`"
LOOP_OVER_NOTHING = "put the loop under an `if`, not over `xs if flag else ()`"


def is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str | bytes))


def is_boolean(node: ast.expr) -> bool:
    match node:
        case ast.Compare() | ast.UnaryOp(op=ast.Not()):
            return True
        case ast.BoolOp(values=values):
            return any(map(is_boolean, values))
        case ast.Call(func=function):
            return is_boolean(function)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return bool(BOOLEAN_NAME.fullmatch(name))
    return False


def always_leaves(body: list[ast.stmt]) -> bool:
    """Returns whether every way to the end of the statements raises or returns."""
    match body:
        case [*_, ast.Raise() | ast.Return()]:
            return True
        case [*_, ast.If(body=then, orelse=otherwise)]:
            return always_leaves(then) and always_leaves(otherwise)
    return False


def has_empty_branch(node: ast.expr) -> bool:
    """Returns whether a loop's iterable is like `xs if flag else ()`, alone or in a call such as `enumerate`."""
    if isinstance(node, ast.Call):
        return any(map(has_empty_branch, node.args))
    return isinstance(node, ast.IfExp) and any(
        ast.unparse(branch) in ("()", "[]", "{}", "''") for branch in (node.body, node.orelse)
    )


def idioms_in(source: str) -> Iterator[tuple[int, str]]:
    """Yields the line of each banned idiom, and what to write instead."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            for repeated, count in ((node.left, node.right), (node.right, node.left)):
                if (is_text(repeated) or isinstance(repeated, ast.List | ast.Tuple)) and is_boolean(count):
                    yield node.lineno, TIMES_A_FLAG
                elif is_text(repeated) and getattr(repeated, "value", None) not in REALLY_REPEATED:
                    yield node.lineno, REPEATED_TEXT
        if isinstance(node, ast.For) and always_leaves(node.body):
            may_skip_the_end = any(isinstance(each, ast.Continue) for each in ast.walk(node))
            if not may_skip_the_end:
                yield node.lineno, LOOP_AS_IF
        if isinstance(node, ast.For | ast.comprehension) and has_empty_branch(node.iter):
            yield node.iter.lineno, LOOP_OVER_NOTHING


def repeated_classes(sources: dict[str, str]) -> dict[str, list[str]]:
    """Returns the files that define each class name that is defined more than once."""
    files = defaultdict(list)
    for file, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(file)
    return {name: found for name, found in files.items() if len(found) > 1}


@pytest.fixture(scope="module")
def sources() -> dict[str, str]:
    found = {str(path.relative_to(PACKAGE)): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}
    assert "errors.py" in found
    return found


def test_the_package_has_no_banned_idiom(sources):
    found = [f"{file}:{line}: {advice}" for file, source in sources.items() for line, advice in idioms_in(source)]
    assert not found, "\n".join(found)


def test_no_two_classes_share_a_name(sources):
    repeated = repeated_classes(sources)
    assert not repeated, "\n".join(f"{name}: {', '.join(files)}" for name, files in repeated.items())


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("'s' * (count != 1)", TIMES_A_FLAG),
        ("' ' * (not tight)", TIMES_A_FLAG),
        ("f'{name}_' * self.is_val", TIMES_A_FLAG),
        ("bool(parts) * [None]", TIMES_A_FLAG),
        ("'.tmp' * shared", REPEATED_TEXT),
        ("f'{name}' * shared", REPEATED_TEXT),
        ("for key in unknown:\n raise Error(key)", LOOP_AS_IF),
        ("for key in keys:\n if key:\n  return key\n else:\n  raise Error", LOOP_AS_IF),
        ("for each in () if quiet else lines:\n print(each)", LOOP_OVER_NOTHING),
        ("[each for each in enumerate(lines if loud else [])]", LOOP_OVER_NOTHING),
        ("' ' * width", None),
        ("[''] * len(cells)", None),
        ("for key in keys:\n if key:\n  return key", None),
        ("for key in keys:\n if not key:\n  continue\n return key", None),
        ("for each in value if is_list else [value]:\n print(each)", None),
    ],
)
def test_each_rule_fires_on_its_idiom_and_not_on_plain_code(source, advice):
    assert list(idioms_in(source)) == ([(1, advice)] if advice else [])


def test_a_class_name_in_two_files_is_found():
    assert repeated_classes({"a.py": "class A: ...\nclass B: ...", "b.py": "class A: ..."}) == {"A": ["a.py", "b.py"]}
