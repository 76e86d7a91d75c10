"""A run's folder, and the commands' work of writing or reading one."""
