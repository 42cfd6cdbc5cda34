"""The HTTP gateway. All but its settings need the extra `gateway`."""
