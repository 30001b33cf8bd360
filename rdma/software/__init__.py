"""What all software devices share: regions, protection domains, work queues and events."""
