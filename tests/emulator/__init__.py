"""Runs the DSL's PTX on a CPU, to check values and synchronisation. See docs/emulator.md."""
