"""The `crossband` command."""
