"""Other systems' models, in and out. Importers only translate: to a job, and to our weights."""
