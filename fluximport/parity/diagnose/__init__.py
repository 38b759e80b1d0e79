"""Judging each pair of arrays, and finding the cause of a difference."""
