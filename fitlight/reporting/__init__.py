"""Text, plots and the web page of a result."""
