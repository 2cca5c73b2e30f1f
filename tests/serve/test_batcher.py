"""The order in which batches are formed, and what a failing one costs."""

import asyncio

import numpy as np

import opgraph
import runtime
from runtime.serve.batcher import WORKERS, Batcher
from runtime.serve.limits import Budget, HttpError, Limits
from runtime.serve.metrics import Metrics
from runtime.serve.model import Model

GRAPH = "opgraph 1\ngraph g(N=1, T=1) {\ninput x: i32[N, T]\noutput y = neg(x)\n}"
FAILING = 13


class Fallible(runtime.Engine):
    """Has no memory for a batch that holds `FAILING`."""

    def __call__(self, inputs):
        if FAILING in inputs["x"]:
            raise opgraph.Error("out of memory")
        return super().__call__(inputs)


def run(requests, abandoned=()):
    """The batches and answers for requests, as (value, rows, T), that come while no worker is free."""
    model = Model(plan := opgraph.compile(opgraph.parse(GRAPH)), {"N": (1, 4), "T": (1, 2)})
    model.start(Fallible(plan, "cpu"))
    batcher = Batcher(model, 0, Metrics(Budget(Limits(0, 1, 1, 1, 1))))

    def submit(value, *shape):
        job = model.job({"x": np.full(shape, value, np.int32)}, model.sizing((shape,)))
        return asyncio.ensure_future(batcher.run(job, lambda: value in abandoned))

    async def main():
        # All are queued in one turn of the loop, and so before a worker can report back.
        tasks = [submit(*request) for request in [(0, 1, 1)] * WORKERS + requests]
        return await asyncio.gather(*tasks[WORKERS:], return_exceptions=True)

    formed, work = [], batcher._workers.submit

    def note(function, batch, loop):
        formed.append([value for each in batch for value in each.job.inputs["x"][:, 0].tolist()])
        work(function, batch, loop)

    batcher._workers.submit = note
    answers = asyncio.run(main())
    return formed[WORKERS:], [a.status if isinstance(a, HttpError) else a["y"].tolist() for a in answers]


def test_the_oldest_goes_first_though_another_shape_could_fill_every_batch():
    batches, answers = run([(1, 1, 1), (2, 1, 2), *[(value, 1, 1) for value in range(3, 10)], (10, 1, 2)])
    assert batches == [[1, 3, 4, 5], [2, 10], [6, 7, 8, 9]]
    assert answers[:3] == [[[-1]], [[-2, -2]], [[-3]]]


def test_a_request_is_neither_split_nor_overtaken_by_smaller_ones():
    assert run([(1, 2, 1), (2, 3, 1), (3, 1, 1), (4, 1, 1)])[0] == [[1, 1], [2, 2, 2, 3], [4]]


def test_an_abandoned_request_is_not_run():
    assert run([(1, 1, 1), (2, 1, 1), (3, 1, 2)], abandoned={1, 3}) == ([[2]], [499, [[-2]], 499])


def test_a_request_that_makes_its_batch_fail_fails_alone(caplog):
    assert run([(1, 1, 1), (FAILING, 1, 1), (3, 1, 1)]) == ([[1, FAILING, 3]], [[[-1]], 500, [[-3]]])
    assert caplog.messages == ["g failed: out of memory"]
