"""A verdict as JUnit XML, with one test case per check."""

from __future__ import annotations

import re

from ircli.verify.verdict import Verdict

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def to_junit(verdict: Verdict) -> str:
    """JUnit knows no `undecided`: such a check is skipped, and exit code 3 adds a case with an error."""
    from xml.etree.ElementTree import Element, SubElement, indent, tostring

    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="ircli verify")
    for name, (status, findings, notes, _) in verdict.outcomes.items():
        case = SubElement(suite, "testcase", classname="ircli.verify", name=name)
        details = "\n".join([*map(str, findings), *notes])
        if status == "failed":
            headline = findings[0].message.partition("\n")[0]
            SubElement(case, "failure", type=findings[0].code, message=headline).text = details
        elif status != "passed":
            SubElement(case, "skipped", message=status).text = details
        elif details:
            SubElement(case, "system-out").text = details
    if verdict.exit_code == 3:
        case = SubElement(suite, "testcase", classname="ircli.verify", name="verdict")
        SubElement(case, "error", message=verdict.conclusion)
    for attribute, path in (("tests", "*"), ("failures", "*/failure"), ("errors", "*/error"), ("skipped", "*/skipped")):
        suite.set(attribute, str(len(suite.findall(path))))
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _NOT_XML.sub("\ufffd", tostring(root, "unicode")) + "\n"
