"""Tables that are made once for a plan, so that asking about each of its steps takes linear time in all."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

from opgraph.plan import Plan

Table = TypeVar("Table")


def once_per_plan(make: Callable[[Plan], Table]) -> Callable[[Plan], Table]:
    """As `functools.cache`, but a table goes when its plan does, and never keeps the weights alive."""
    tables: WeakKeyDictionary[Plan, Table] = WeakKeyDictionary()

    @functools.wraps(make)
    def table(plan: Plan) -> Table:
        if plan not in tables:
            tables[plan] = make(plan)
        return tables[plan]

    return table
