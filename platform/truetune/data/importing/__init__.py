"""Users' files into manifests: a source gives source_rows, a layout makes rows of them, and the rows are written."""
