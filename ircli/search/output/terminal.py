"""The screen of `ircli plan`."""

from __future__ import annotations

from rich.text import Text

from ircli.report.terminal import Page
from ircli.search.output.tables import LOSERS_HEADER, describe_search, list_remarks, tabulate
from ircli.search.plans import Plans


def render_plans(plans: Plans) -> Text:
    page = Page()
    page.heading(f"{plans.name}: {describe_search(plans)}")
    page.table(*tabulate([plans.nearest] if plans.nearest else plans.entries))
    if plans.losers:
        page.heading("Why others lost")
        page.table(LOSERS_HEADER, "<<<", [[kind, str(choice), why] for kind, choice, why in plans.losers])
    page.line("")
    for remark in list_remarks(plans):
        page.line(remark)
    return page.text()
