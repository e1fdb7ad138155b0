"""Options that the API, the command and the scripts share. Nothing here imports torch."""
