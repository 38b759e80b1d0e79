"""Reading a table of numbers, however it was saved."""
