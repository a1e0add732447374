"""Folders and files that may be on a disk or in an S3 bucket."""
