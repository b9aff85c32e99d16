"""The package's version, which a checkout knows without being installed."""

VERSION = "0.1.0"
