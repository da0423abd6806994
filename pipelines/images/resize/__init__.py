"""Crop and resize with an antialiasing triangle filter, as Pillow does with BILINEAR and a box."""
