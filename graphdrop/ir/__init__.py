"""The intermediate representation: programs, ops, values, state and their text form."""
