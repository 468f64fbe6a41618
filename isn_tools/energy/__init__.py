"""`isn energy`: the time and energy of preprocessing, computing and communicating."""
