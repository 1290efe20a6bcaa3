"""Images, snapshots, and the free space that they and Computers share."""
