"""The op table. The checker, the schema, the reference and the docs all read it."""

from opgraph.ops import moves, pointwise, products, reductions
from opgraph.ops.record import Op

OPS: dict[str, Op] = {op.name: op for op in (*products.OPS, *pointwise.OPS, *reductions.OPS, *moves.OPS)}
