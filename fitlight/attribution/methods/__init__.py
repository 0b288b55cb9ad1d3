"""One module for each scoring method: a scoring function, and a class whose fields are the method's settings."""
