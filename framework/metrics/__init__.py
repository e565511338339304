"""Accumulating metrics, and reducing them over ranks."""
