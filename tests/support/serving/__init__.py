"""Servers, their clients, and the text and images that pass between them."""
