"""Whether a task's answers come from a closed set."""

import re
from collections import Counter
from collections.abc import Iterable

from site_interp.data.task import Example, Task, as_text
from site_interp.errors import OptionError

Labels = tuple[str, ...]
_MOST = 100
_EXAMPLES_A_LABEL = 4
_SEEN_ONCE = 0.05  # this share of the answers estimates the chance that the next one is new
_FEW = 10


def labels_of(task: Task) -> Labels:
    """The answers of its train and valid splits, sorted, if a new input will have one of them too.

    That is taken to be so where there are 2 to 100 answers, with four examples each on average,
    and at most 5% of the examples have an answer of their own. More than ten answers that mostly
    stand in their inputs are copied from there, and are no labels.
    """
    examples = (*task.train, *task.valid)
    counts = Counter(example.output.strip() for example in examples)
    if not 2 <= len(counts) <= min(_MOST, len(examples) // _EXAMPLES_A_LABEL):
        return ()
    if any("\n" in answer for answer in counts):
        return ()
    if list(counts.values()).count(1) > _SEEN_ONCE * len(examples):
        return ()
    if len(counts) > _FEW and 2 * sum(map(_is_copied, examples)) > len(examples):
        return ()
    return tuple(sorted(counts))


def to_labels(given: Iterable[object]) -> Labels:
    """A user's own list, in its order and each label once."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise OptionError(f"labels must be True, False or a list of answers, not {given!r:.60}.")
    labels = tuple(dict.fromkeys(as_text(label, "labels", "label").strip() for label in given))
    if len(labels) < 2 or not all(label and "\n" not in label for label in labels):
        raise OptionError("labels must hold two or more answers, each a line of text.")
    return labels


def _is_copied(example: Example) -> bool:
    word = rf"(?<!\w){re.escape(example.output.strip())}(?!\w)"
    return re.search(word, example.input) is not None
