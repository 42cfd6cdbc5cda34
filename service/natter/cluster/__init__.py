"""How replicas share the work: membership, ownership of partitions, routing and admission. Internal."""
