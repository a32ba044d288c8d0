"""The models and settings that each kind of data gets where nobody says otherwise.

A `Recipe` holds a model and its data. Given the user's `Overrides`, it makes a `Job`: one run
with everything decided. `gradloom train` and `Recipe.fit` run the same job.
"""
