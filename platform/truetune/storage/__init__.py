"""Files and folders, on a disk or at a URI such as s3://."""
