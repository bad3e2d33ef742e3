"""Starting a federation and taking it down again."""
