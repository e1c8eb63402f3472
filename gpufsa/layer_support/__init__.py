"""Operator definitions, and the support queries that they answer."""
