"""From a program to a plan that any device can run: lay out, fuse, order, allocate."""
