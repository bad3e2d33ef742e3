"""Scripts and studies that measure the figures in the docs."""

# Before torch, whose threading it sets up.
import fedsim  # noqa: F401
