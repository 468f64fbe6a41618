"""A host's part in `isn accept`."""
