"""CycDE as an RLlib algorithm."""
