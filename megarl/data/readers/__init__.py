"""One reader for each kind of file. Each yields blocks of rows."""
