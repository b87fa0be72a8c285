"""A package, so that the browser and the service that its tests share end with them."""
