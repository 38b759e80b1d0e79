"""The steps of a study: embed a cohort, fine-tune a classifier, and predict."""
