"""Records this process's own traffic in a file that Wireshark reads."""
