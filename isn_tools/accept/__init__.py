"""`isn accept`: choosing the traffic that tests every link, and judging what it shows."""
