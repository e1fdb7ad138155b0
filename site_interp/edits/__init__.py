"""What is done to a forward pass, and how it is saved and served. No TransformerLens here."""

# A file's class is looked for among those that are defined, so the package's own always are.
from site_interp.edits import builtin, chaining, function_vector, tuned_injection  # noqa: F401
