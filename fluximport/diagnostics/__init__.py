"""Advice about rules: problems put into words, tried fixes, and first drafts."""
