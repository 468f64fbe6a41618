"""Rich's consoles, apart from console.py so that the quickest commands need not load them."""

from rich.console import Console

# Without markup, names from users' files stay text.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)
