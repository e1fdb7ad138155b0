"""Running models on shared prefixes. The engine knows no method of fitting."""
