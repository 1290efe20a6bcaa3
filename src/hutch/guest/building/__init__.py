"""The parts of an image's build that touch its files. Each is a program of its own, which the host runs."""
