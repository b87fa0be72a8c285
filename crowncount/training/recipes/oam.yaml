# The YOLOv11-OAM paper's recipe. Its only augmentation is the architecture's `balance` part.
epochs: 100
batch: 4
imgsz: 1024
activation: silu
optimizer: adam
lr: 0.01
schedule: cosine
warmup: 0
momentum: 0.937
weight_decay: 0.0001
