"""Opens what earlier releases stored. Nothing outside this package knows an older format."""
