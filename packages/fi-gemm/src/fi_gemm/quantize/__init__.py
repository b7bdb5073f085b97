"""Quantised values, and the operators that make and read them."""
