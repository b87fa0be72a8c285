"""The pretrained DINOv2-S network that turns a picture of a crown into an embedding, for naming species."""
