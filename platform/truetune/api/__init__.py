"""What Python programs call. `truetune/__init__.py` lists the public names."""
