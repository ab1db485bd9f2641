"""The one place that understands a chat template. It finds out what a template does by rendering it."""

from surefoot.data.template.template import Template, TurnOutline

__all__ = ["Template", "TurnOutline"]
