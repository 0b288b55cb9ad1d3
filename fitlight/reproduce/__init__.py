"""The paper's experiments, its published results, and the tables that compare fitlight's results with them."""
