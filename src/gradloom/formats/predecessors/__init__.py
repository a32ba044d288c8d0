"""Opens the saved models of neurex, intricate and tensorloop. docs/importing.md describes them."""
