"""One reader for each way of laying out records. `detect.read_rows` picks among them by content."""
