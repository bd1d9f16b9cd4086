"""The primitives, a file per family. Each has its type rule, traits, gradient and reference."""
