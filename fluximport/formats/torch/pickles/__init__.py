"""Pickles, read as data: `machine` records what a pickle asks for, and `tree` says what that means."""
