"""The accuracy rule, and the tools built on it: `check`, `compare`, and the commands."""
