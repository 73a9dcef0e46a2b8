"""The simulated metadata services, for both kinds of simulation."""
