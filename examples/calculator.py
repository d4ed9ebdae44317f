"""A tool for jobs/calculator.yaml. Its name, type hints and docstring are what the model is told of it."""

import operator
import re

SUM = re.compile(r"\s*(\d{1,20})\s*([-+*])\s*(\d{1,20})\s*")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculate(expression: str) -> int:
    """Adds, subtracts or multiplies.

    Args:
        expression: Such as 2 + 3
    """
    # The model writes the argument, and a tool runs with your rights. So never hand it to eval() or to a shell.
    if not (found := SUM.fullmatch(expression)):
        raise ValueError("write two whole numbers with +, - or * between them")
    return OPERATIONS[found[2]](int(found[1]), int(found[3]))
