"""The commands. Each imports its implementation when it runs, so that `--help` stays fast."""
