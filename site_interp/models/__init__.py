"""Loading a model, knowing it by its content, and borrowing it for a job."""
