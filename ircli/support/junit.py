"""JUnit XML, which CI services show as test results."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Case(NamedTuple):
    """A test case. `message` and `code` say why it has not passed."""

    name: str
    outcome: Literal["passed", "failure", "error", "skipped"]
    message: str = ""
    details: str = ""
    code: str = ""


def render_junit(command: str, subject: str, cases: Iterable[Case]) -> str:
    """One suite, named after the command. CI services know a case by class and name, so the class has the `subject`."""
    from xml.etree.ElementTree import Element, SubElement, indent, tostring

    root, classname = Element("testsuites"), ".".join(filter(None, ["ircli", command, subject]))
    suite = SubElement(root, "testsuite", name=f"ircli {command}")
    for name, outcome, message, details, code in cases:
        case = SubElement(suite, "testcase", classname=classname, name=name)
        if outcome != "passed":
            SubElement(case, outcome, {"type": code} if code else {}, message=message).text = details
        elif details:
            SubElement(case, "system-out").text = details
    for attribute, path in (("tests", "*"), ("failures", "*/failure"), ("errors", "*/error"), ("skipped", "*/skipped")):
        suite.set(attribute, str(len(suite.findall(path))))
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _NOT_XML.sub("\ufffd", tostring(root, "unicode")) + "\n"
