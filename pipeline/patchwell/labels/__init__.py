"""Reading labels and matching them to items."""
