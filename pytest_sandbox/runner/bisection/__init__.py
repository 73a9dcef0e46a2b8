"""--sandbox-bisect: explains each failure by replaying subsets of the tests that preceded it."""
