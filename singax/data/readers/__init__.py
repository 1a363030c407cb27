"""File formats: turning bytes into tables, images and records, for the sources to use."""
