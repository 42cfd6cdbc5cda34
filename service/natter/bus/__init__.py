"""Everything that is NATS: subjects, wire formats, streams and partitions. Internal."""
