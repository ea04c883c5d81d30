"""Turns NVIDIA's headers and the descriptions in api/ into marshalling code."""
