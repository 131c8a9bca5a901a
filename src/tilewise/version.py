"""The version, where any layer can import it."""

VERSION = "0.1.0"
