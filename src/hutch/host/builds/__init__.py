"""Building images from Dockerfiles, committing Computers to images, and pruning both.

Each step that changes files gives an image of its own, with no name: its parent and one more layer. The next RUN is a
Computer on that image, and the cache only maps what a step depends on to that image's digest.
"""
