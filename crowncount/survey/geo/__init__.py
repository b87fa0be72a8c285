"""Geographic positions: raster and camera placement, drone metadata, vector files and plots."""
