"""A fitted model to and from a folder, and the commands that write or read one."""
