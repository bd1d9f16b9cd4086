"""Which op is which in two programs, their differences, and pictures."""
