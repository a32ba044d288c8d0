"""Training, evaluation and prediction, written on the public tensor API."""
