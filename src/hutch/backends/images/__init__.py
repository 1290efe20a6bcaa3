"""Imported images: pulling, converting and unpacking them. VM images are in `vm/images.py`."""
