"""Divides a product into tasks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from esmdriver.preparation.product import Product


class Task(NamedTuple):
    """Some consecutive records of one variable, or of a vector's two components."""

    variables: tuple[int, ...]  # Their places in the product.
    block: range


def tasks_of(product: Product) -> list[Task]:
    """Returns the tasks that make a whole product."""
    groups: dict[tuple[str, bytes], list[int]] = {}
    for number, variable in enumerate(product.variables):
        groups.setdefault((variable.read_with, variable.bounds.tobytes()), []).append(number)
    return [Task(tuple(group), block) for group in groups.values() for block in product.variables[group[0]].blocks]


def divided(product: Product, lost: Mapping[str, Sequence[int]]) -> tuple[list[Task], list[Task]]:
    """Returns the tasks of the records that a store has, and of those that it lacks.

    A task is cut before its first lost record, except in a climatology, whose months are computed whole.
    """
    lost_of = [set(lost.get(variable.field.name, ())) for variable in product.variables]
    done = []
    left = []
    for variables, block in tasks_of(product):
        missing = [record for record in block if any(record in lost_of[number] for number in variables)]
        cut = missing[0] if missing else block.stop
        if missing and product.kind == "climatology":
            cut = block.start
        done.append(Task(variables, range(block.start, cut)))
        left.append(Task(variables, range(cut, block.stop)))
    return [task for task in done if task.block], [task for task in left if task.block]


def outermost(tasks: Sequence[Task]) -> set[Task]:
    """Returns tasks for the first and the last record of each variable among some tasks, which are in order."""
    firsts = {variables: Task(variables, block[:1]) for variables, block in reversed(tasks)}
    lasts = {variables: Task(variables, block[-1:]) for variables, block in tasks}
    return {*firsts.values(), *lasts.values()}
