"""The table of what the proof knows beyond the ops' factor rules. Importing this package fills it, in this order."""

from importlib import import_module

from ircli.verify.proof.lemmas.table import LEMMAS, lemma, lemmas_for

for _module in (
    "own_work",
    "views",
    "algebra",
    "lookups",
    "merged_rows",
    "ignored_labels",
    "conditions",
    "online_softmax",
):
    import_module(f"{__name__}.{_module}")

__all__ = ["LEMMAS", "lemma", "lemmas_for"]
