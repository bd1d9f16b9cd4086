"""What the data-parallel tests run on each rank, and how they start it."""
