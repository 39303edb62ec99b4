"""What is minimised: sums over the rows, and penalties."""
