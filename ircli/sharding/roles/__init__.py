"""The plan's `parallel`: layouts that follow from the role of each mesh axis, and from the graph alone."""

from ircli.sharding.roles.assigning import Derived, assign_roles

__all__ = ["Derived", "assign_roles"]
