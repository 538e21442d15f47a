"""Reads other people's code, and finds what fails on some release in a range."""
