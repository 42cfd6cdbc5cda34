"""What a frontend must know: subjects, inputs, responses and the older envelopes. No I/O. Internal."""
