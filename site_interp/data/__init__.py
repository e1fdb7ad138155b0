"""Tasks, prompts and scoring. Nothing here imports torch."""
