"""Progress bars and loss curves in a terminal or a notebook."""
