"""Devices, programs, buffers and launches. Nothing here knows an operator."""
