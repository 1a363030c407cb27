"""The guesses of `singax init` about a table: its columns, its label and its split."""
