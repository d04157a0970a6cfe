"""The shardings of a module, as meshes and layouts: Shardy's named axes, and GSPMD's tilings of devices."""

from ircli.formats.stablehlo.shardings.shardy import Shardings

__all__ = ["Shardings"]
