"""Development tools. None is a part of the package."""
