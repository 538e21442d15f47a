"""A run as JSON and as JUnit."""

import json
import re
from xml.etree import ElementTree

from compat import __version__
from compat._selftest.records import Outcome, Run

_JSON_VERSION = 1
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def files_of(run: Run) -> dict[str, bytes]:
    if run.is_bench:
        return {"bench.json": as_json(run).encode()}
    return {"selftest.json": as_json(run).encode(), "selftest.xml": as_junit(run)}


def as_json(run: Run) -> str:
    document: dict[str, object] = {
        "format_version": _JSON_VERSION,
        "compat": __version__,
        "machine": run.report and run.report.facts,
        "passed": run.passed,
        "seconds": run.seconds,
        "problems": run.problems,
    }
    if run.is_bench:
        document["shapes"] = [
            race.shape._asdict()
            | {"auto": race.auto, "fastest": race.fastest}
            | {"backends": {name: each._asdict() for name, each in race.timings.items()}}
            for race in run.races
        ]
    else:
        document["groups"] = [
            {"name": result.plan.name, "status": result.status, "seconds": result.seconds}
            | {"cases": [each._asdict() for each in result.outcomes]}
            for result in run.groups
        ]
    return json.dumps(document, indent=2)


def as_junit(run: Run) -> bytes:
    suites = {result.plan.name: result.outcomes for result in run.groups}
    # Or a CI system that reads only this file would call the run green.
    if run.problems:
        suites["machine"] = [Outcome("requirements", "failed", "\n".join(run.problems))]
    root = ElementTree.Element("testsuites", name="compat selftest", time=f"{run.seconds:.3f}")
    for name, outcomes in suites.items():
        statuses = [each.status for each in outcomes]
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            name=name,
            tests=str(len(outcomes)),
            failures=str(statuses.count("failed")),
            errors="0",
            skipped=str(statuses.count("skipped")),
            time=f"{sum(each.seconds for each in outcomes):.3f}",
        )
        for each in outcomes:
            case = ElementTree.SubElement(
                suite, "testcase", classname=name, name=each.name, time=f"{each.seconds:.3f}"
            )
            if each.status != "passed":
                tag = "failure" if each.status == "failed" else "skipped"
                detail = ElementTree.SubElement(case, tag, message=_NOT_IN_XML.sub("", each.reason))
                detail.text = _NOT_IN_XML.sub("", each.traceback)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document
