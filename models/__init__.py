"""The networks, their checkpoints and the shipped weights."""
