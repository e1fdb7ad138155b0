"""Ways to get an edit from a task, one in each file."""
