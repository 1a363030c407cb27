"""Writing predictions to files."""
