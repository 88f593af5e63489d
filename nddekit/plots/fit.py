"""Pictures of what `nk.fit` found. They are drawn in `fitting`, since a result can draw itself."""

from nddekit.fitting.pictures import curves, overview, profile, residuals

__all__ = ["curves", "overview", "profile", "residuals"]
