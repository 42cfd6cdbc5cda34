"""Skills and prompt templates, read from the operator's folders."""
