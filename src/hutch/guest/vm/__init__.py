"""What a guest does only in a VM."""
