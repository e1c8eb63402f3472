"""The functions behind the commands. Each returns a report that can be printed as JSON."""
