"""Tasks and inputs from users' files and objects. Every value stays the text that it was."""
