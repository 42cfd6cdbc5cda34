"""Reads what senders and tools attach: PDFs, text files and photos."""
