"""An explanation, and the sentences that tell it. Every word of them comes from a measurement."""

import html
import textwrap
from dataclasses import dataclass
from typing import Any

import pandas as pd

from site_interp.data.cards import PART_NAMES, figure, in_words
from site_interp.data.edges import LOGITS

_INTO = {"q": "queries", "k": "keys", "v": "values"}
_OF_ALL_LINKS = 0.02  # a main link has at least this share of the highest link's score
_OF_OWN_LINKS = 0.25  # and this share of its source's highest
_LISTED = 8
_SIZE_RULES = {
    "given": "",
    "smallest": (
        "The size was chosen on the training pairs, so the held-out figures may miss its limits. "
        "Those limits are a faithfulness from 0.85 to 1.15, and a KL of at most 0.16 nats and at "
        "most 15% of the KL with no nodes."
    ),
    "readable": (
        "No set of up to 80 nodes kept the behaviour. This smaller size was chosen only so that "
        "the result is easy to read."
    ),
}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Explanation:
    """What `explain` returns. Each error is the standard error over the held-out pairs."""

    heads: pd.DataFrame
    """A row for each node: the head's `name`, `layer` and `head`, the part that it runs `at`, the
    part that it `reads` with so much `attention`, its integrated `score` there, and its `group`."""
    groups: pd.DataFrame
    """A row for each `group`, numbered from 1: its `at`, `reads`, `heads` and summed `score`, the
    faithfulness that is `lost` without it with its `error`, and the `kl` without it."""
    links: pd.DataFrame
    """A row for each link: the `source` group, the `reader` group or `logits`, what the link goes
    `into` (`q`, `k`, `v` or `logits`), and its `score`."""
    faithfulness: float
    """(set − empty) / (whole − empty) of the mean metric, on the held-out pairs."""
    faithfulness_error: float
    """The standard error of the faithfulness."""
    kl: float
    """The next token's KL divergence from the whole model's, on the held-out pairs."""
    kl_error: float
    """The standard error of the KL."""
    tests: pd.DataFrame
    """The `faithfulness` with its `error`, the `kl` with its `kl_error`, and the `metric` of each
    `run`. The runs are the explanation, its knock-out, random sets of its size and their
    knock-outs, the whole model and the empty set."""
    left_out: pd.DataFrame
    """The nodes outside the set that have at least a tenth of the highest score."""
    cells: pd.DataFrame
    """Where each node reads, as rows of `attribute_attention`."""
    parts: dict[str, str]
    """The parts of the prompts, in order, each with its text in one prompt."""
    examples: pd.DataFrame
    """The first held-out pair, with the columns of `Attribution.examples`."""
    metric: str
    """The metric's name."""
    n: int
    """The number of held-out pairs."""
    n_fitted: int
    """The number of pairs that the set was found on."""
    size_rule: str
    """How the size came about. It was `given`, or it is the `smallest` that keeps the behaviour, or
    no small set does and it is just `readable`."""
    notes: tuple[str, ...] = ()
    """Anything else that a reader must know, such as why there are no links."""

    @property
    def main_links(self) -> pd.DataFrame:
        """The links that the sentences name and the figure draws.

        Each has at least 2% of the highest link's score, and a quarter of its source's highest.
        """
        links = self.links
        sizes = links["score"].abs()
        own = sizes.groupby(links["source"]).transform("max")
        return links[
            (sizes >= _OF_ALL_LINKS * sizes.max()) & (sizes >= _OF_OWN_LINKS * own) & (sizes > 0)
        ]

    @property
    def sentences(self) -> list[str]:
        """A sentence for each group, in the order of `groups`."""
        return [self._sentence(group) for group in self.groups.itertuples()]

    @property
    def findings(self) -> list[str]:
        """The paragraphs that say how well the explanation holds, and what it leaves out."""
        tests = self.tests.set_index("run")
        shares = {run: figure(row["faithfulness"], row["error"]) for run, row in tests.iterrows()}
        kept = (
            f"On {self.n} held-out pairs, these {len(self.heads)} nodes have a faithfulness of "
            f"{shares['explanation']}, by {self.metric}. Their KL divergence from the whole model "
            f"is {figure(self.kl, self.kl_error)}. With no nodes it is "
            f"{tests['kl']['empty set']:.2f}. If these nodes are ablated and all others are kept, "
            f"the faithfulness is {shares['knocked out']}."
        )
        if "random set" in shares:
            kept += f" Random sets of the same size have a faithfulness of {shares['random set']}."
        about_mlps = "The MLPs were left running, and paths through MLPs are not counted as links."
        paragraphs = [kept, _SIZE_RULES[self.size_rule], about_mlps, self._about_left_out()]
        return [*filter(None, paragraphs), *self.notes]

    def _sentence(self, group: Any) -> str:
        names = group.heads.split()
        s = "s" * (len(names) == 1)
        links = self.main_links
        links = links[links["source"] == group.group]
        to_logits = links[links["reader"] == LOGITS]
        clauses = [f"read{s} {_part(group.reads, group.at)}"]
        if fed := self._fed_by(links.drop(to_logits.index), group.group):
            clauses.append(f"feed{s} {fed}")
        if len(to_logits):
            way = "in favour of" if to_logits["score"].iloc[0] > 0 else "against"
            clauses.append(f"write{s} to the logits {way} the answer")
        if group.score < 0 and not (to_logits["score"] < 0).any():
            clauses.append(f"work{s} against the answer")
        *first, last = clauses
        joined = ", ".join([*first, f"and {last}"]) if first else last
        return f"At {_part(group.at)}, {'head' if s else 'heads'} {in_words(names)} {joined}."

    def _fed_by(self, links: pd.DataFrame, source: int) -> str:
        """Say which groups' queries, keys and values one group's links go into."""
        readers_of: dict[str, list[Any]] = {}
        for reader, kinds in links.groupby("reader", sort=False)["into"]:
            inputs = in_words([name for kind, name in _INTO.items() if kind in set(kinds)])
            readers_of.setdefault(inputs, []).append(reader)
        fed = []
        for inputs, readers in readers_of.items():
            whose = f"group{'s' * (len(readers) > 1)} {in_words(list(map(str, sorted(readers))))}"
            if readers == [source]:
                whose = "later heads in this group"
            fed.append(f"the {inputs} of {whose}")
        return in_words(fed)

    def _about_left_out(self) -> str:
        listed = [
            f"{row.name} at {_part(row.at)} ({row.score:+.2f})"
            for row in self.left_out.head(_LISTED).itertuples()
        ]
        if len(self.left_out) > _LISTED:
            listed.append(f"{len(self.left_out) - _LISTED} more")
        return (
            f"The set leaves out these nodes with large scores: {in_words(listed)}."
            if listed
            else ""
        )

    def __repr__(self) -> str:
        numbered = [
            textwrap.fill(sentence, 100, initial_indent=f"{number:>2}. ", subsequent_indent=" " * 4)
            for number, sentence in enumerate(self.sentences, start=1)
        ]
        return "\n\n".join(["\n".join(numbered), *(textwrap.fill(x, 100) for x in self.findings)])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{html.escape(sentence)}</li>" for sentence in self.sentences)
        return f"<ol>{items}</ol>" + "".join(f"<p>{html.escape(x)}</p>" for x in self.findings)


def _part(part: str, at: str = "") -> str:
    """Return the words for a part, as it is seen from the part `at`."""
    if part == at == "END":
        return "END itself"
    return "what the edit writes" if part == "edit" else PART_NAMES.get(part, part)
