class CommunicationError(RuntimeError):
    """A rank is gone, silent, or doing something else. The communicator cannot be used again."""
