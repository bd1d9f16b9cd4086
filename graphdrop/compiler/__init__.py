"""From a program to a plan that any device can run: lower, lay out, fuse, schedule, allocate."""
