"""Opens photos and rasters, and reads their pixels as RGB."""
