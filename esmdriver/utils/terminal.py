"""Tables for the terminal."""

import sys
from collections.abc import Iterable, Sequence


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]], piped_width: int = 400) -> None:
    """Prints a table. In a pipe it is wide by default, so that a row stays on one line."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(head, overflow="fold") for head in heads), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    if table.rows:
        width = None if sys.stdout.isatty() else piped_width
        Console(markup=False, emoji=False, highlight=False, width=width).print(table)
