"""`isn-lab train`: data-parallel training on two islands of unequal speed."""
