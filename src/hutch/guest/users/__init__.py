"""Users in a Computer: real ones where it has the ids, and faked ones where it has only root's."""
