"""A job as its checks leave it, for tests that need its plan or its tokens and no model."""

from truetune.data.shares import TokenTables
from truetune.job.file import load_job
from truetune.preflight.inputs import check_inputs
from truetune.preflight.planning import plan_run, tokenise_here


def plan(job, *overrides):
    """Returns the job's `PlannedRun`."""
    inputs = check_inputs(load_job(job, overrides), job)
    return plan_run(inputs, tokenise_here(inputs))


def examples(planned):
    """Returns a `PlannedRun`'s training examples, in the order of their files."""
    tables = list(tokenise_here(planned.inputs)["train"])
    return list(TokenTables(tables, map(len, tables)).examples(planned.data.indexes["train"].examples.rows))
