"""Users' files into manifests: a source gives records, a layout makes rows of them, and the rows are written."""
