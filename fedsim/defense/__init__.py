"""The interface that defenses implement."""
