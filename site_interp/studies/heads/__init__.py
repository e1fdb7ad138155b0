"""Which heads do a task, and what the evidence is."""
