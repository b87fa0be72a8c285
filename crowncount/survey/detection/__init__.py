"""The geometry of detection: scaling an image, tiling it, and merging the boxes into one for each crown."""
