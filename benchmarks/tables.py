"""Prints a Markdown table a row at a time."""


def table(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
