"""The fabric: its model, its file format and its generators."""
