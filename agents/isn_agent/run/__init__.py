"""The processes that `isn-agent run` puts around a job."""
