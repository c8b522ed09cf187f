"""NONMEM runs: a control stream becomes a model file, which is checked against the run's own output."""
