"""The second stage, which names the species of detected crowns with a classifier on pretrained features."""
