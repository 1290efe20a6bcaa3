"""Running a program in bubblewrap: what containers, attached machines and the image tools share."""
