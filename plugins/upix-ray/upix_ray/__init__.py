"""The executor "ray"."""

from upix_ray.executor import Ray

__all__ = ["Ray"]
