"""Backbones, heads and normalisation layers."""
