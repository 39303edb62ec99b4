"""Ways to minimise an `Objective`. Each works on a tile of problems."""
