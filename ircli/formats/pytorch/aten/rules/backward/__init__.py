"""PyTorch's backward operators. Where they can be, they are ircli's gradient rules applied to the forward lowering."""

from ircli.formats.pytorch.aten.rules.backward import activations, attention, layers, losses, shapes  # noqa: F401
