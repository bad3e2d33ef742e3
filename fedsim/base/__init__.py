"""What every layer needs: errors, options, seeds, tensors, plug-in lookup, the terminal and atomic files."""
