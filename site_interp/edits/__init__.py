"""What is done to a forward pass. Nothing here imports TransformerLens."""
