"""Checks rank programs, whoever made them. It knows nothing of how ircli partitions."""

from ircli.verify.driver import ill_formed_verdict, verify
from ircli.verify.output.github import to_annotations
from ircli.verify.output.junit import to_junit
from ircli.verify.output.terminal import render_verdict
from ircli.verify.proof.lemmas.identities import add_lemma
from ircli.verify.verdict import CHECKS, Finding, Verdict

__all__ = [
    "CHECKS",
    "Finding",
    "Verdict",
    "add_lemma",
    "ill_formed_verdict",
    "render_verdict",
    "to_annotations",
    "to_junit",
    "verify",
]
