"""Prints the results of `truetune verify`."""

from collections.abc import Iterable

from truetune.errors import TruetuneError
from truetune.runs.verification import Finding


def report_findings(findings: Iterable[Finding], verdict: str) -> None:
    """Prints a line for each finding. If any has a fault, raises an error that starts with `verdict`."""
    faults = []
    for finding in findings:
        print(f"{'DIFFERS' if finding.faults else 'ok':<8}{finding.part:<12}{finding.location}", flush=True)
        faults += [f"{finding.part}: {'; '.join(finding.faults)}"] if finding.faults else []
    if faults:
        raise TruetuneError(f"{verdict}. {'. '.join(faults)}.")
