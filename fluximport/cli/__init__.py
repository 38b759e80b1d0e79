"""The `fluximport` command: argument parsing and display."""
