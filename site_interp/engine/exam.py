"""What is asked of a model: some items of a task, as prompts."""

from dataclasses import dataclass

from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.recipe import MAX_NEW_TOKENS
from site_interp.data.sampling import demonstrations
from site_interp.data.scoring import Scorer
from site_interp.data.task import Task, require_task
from site_interp.data.templates import Template
from site_interp.engine.tokens import Prompter, Tokens
from site_interp.errors import TaskError, require_count


@dataclass(frozen=True, kw_only=True)
class Exam:
    """The items of a task that are asked, and how."""

    task: Task
    template: Template
    split: str = "test"
    limit: int | None = None
    n_shots: int = 0
    demo_sets: int | None = None
    seed: int = 0
    max_new_tokens: int = MAX_NEW_TOKENS

    def __post_init__(self) -> None:
        require_task(self.task)
        require_count("n_shots", self.n_shots, 0)
        require_count("seed", self.seed, 0)
        require_count("max_new_tokens", self.max_new_tokens)
        if self.demo_sets is not None:
            require_count("demo_sets", self.demo_sets)

    def scorers(self) -> list[Scorer]:
        scorers = [Scorer.of(self.task, y) for _, y in self.task.items(self.split, self.limit)]
        for number, scorer in enumerate(scorers, start=1):
            if "\n" in scorer.target:
                raise TaskError(
                    f"{self._label(number)} has a line break in its answer, but answers are read "
                    "up to the end of their first line."
                )
        return scorers

    def prompt(self, prompter: Prompter, item: int) -> Tokens:
        number = item % self.demo_sets if self.demo_sets else item
        shots = demonstrations(self.task, self.n_shots, self.seed, number)
        text = prompter.text(self.task.items(self.split)[item].input, shots)
        label = f"{self._label(item + 1)}, as a {self.n_shots}-shot prompt,"
        return prompter.encode(text, label, self.max_new_tokens)

    def check(self, model: TransformerBridge) -> None:
        """Raise whatever sitting the exam would."""
        prompter = Prompter(model, self.template)
        for item in range(len(self.scorers())):
            self.prompt(prompter, item)

    def _label(self, number: int) -> str:
        return f"{self.task.name}, {self.split} example {number}"
