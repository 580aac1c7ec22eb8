"""xformers' attention, with its signature and conventions. Only the import changes."""

from regard._frameworks import require

require("torch", __name__)

from regard.xformers import ops

__all__ = ["ops"]
