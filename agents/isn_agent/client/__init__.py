"""What runs inside a rank: the public client, and its link to the agent."""
