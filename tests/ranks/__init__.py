"""What the data-parallel tests run on each rank."""
